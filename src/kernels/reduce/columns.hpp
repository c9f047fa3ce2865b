// Sums down the columns, made by a kernel that works along the rows, as a norm's gradient needs.
#pragma once

#include "lower/body.hpp"

namespace warpfuse {

/// Each takes up to 16 registers of every thread.
constexpr int max_partial_sums = 3;

/// Puts a PartialSums under each sum down the columns of an array whose rows are reduced too.
std::vector<NodePtr> share_column_sums(const std::vector<NodePtr>& outputs, const Gpu& gpu);

/// For a body that has `column_sums`.
Step rows_and_columns_step(const Body& body, const Gpu& gpu);

}  // namespace warpfuse
