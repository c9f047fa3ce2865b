// The reduce family: bodies with reduced axes.
#pragma once

#include "kernels/family.hpp"

namespace warpfuse {

/// Merges `count` arrays of partial totals, each with one for every row, and finishes the rows.
Step merging_step(const Body& body, Address partials, std::int64_t count);

/// Each takes up to 16 registers of every thread.
constexpr int max_partial_sums = 3;

/// Its Kernel is [teams, columns], which add up to the sums down its operand's columns.
struct PartialSums {
  bool operator==(const PartialSums&) const = default;
};
inline bool sums_columns(const Node* node) { return config_of<PartialSums>(*node) != nullptr; }

/// Puts one under each sum down the columns of an array whose rows are reduced too.
Nodes share_column_sums(const Nodes& outputs, const Signature& signature, const Gpu& gpu);

/// For a body that has `column_sums`.
Step rows_and_columns_step(const Body& body, const Gpu& gpu);

}  // namespace warpfuse
