// Sums down the columns, made by a kernel that works along the rows, as a norm's gradient needs.
#pragma once

#include "kernels/family.hpp"

namespace warpfuse {

/// Each takes up to 16 registers of every thread.
constexpr int max_partial_sums = 3;

/// Its Kernel is [teams, columns], which add up to the sums down its operand's columns.
struct PartialSums {
  bool operator==(const PartialSums&) const = default;
};
inline bool sums_columns(const Node* node) { return config_of<PartialSums>(*node) != nullptr; }

/// Puts one under each sum down the columns of an array whose rows are reduced too.
std::vector<NodePtr> share_column_sums(const std::vector<NodePtr>& outputs,
                                       const Signature& signature, const Gpu& gpu);

/// For a body that has `column_sums`.
Step rows_and_columns_step(const Body& body, const Gpu& gpu);

}  // namespace warpfuse
