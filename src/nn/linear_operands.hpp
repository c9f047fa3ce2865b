// The Composite nodes of linear attention in 16 bits, and of its gradient.
#pragma once

#include <optional>

#include "graph/node.hpp"
#include "warpfuse/expr.hpp"

namespace warpfuse::nn {

/// The first gives the values and the last state. The second takes their cotangents as two more
/// operands, and gives the gradients of the first six.
constexpr std::string_view linear_name = "linear_attention",
                           linear_gradient_name = "linear_attention gradient";

/// Checked, and each is [batch or sequences, heads, rows, columns]. The gates have the values'
/// heads, and one column or the keys'.
struct LinearOperands {
  Expr q, k, v, state;
  std::optional<Expr> log_decay, beta;
  Expr scale;
  std::optional<Expr> ends;  // int32

  /// As a node's operands. One that is absent has no elements.
  Exprs listed() const;
  static LinearOperands of(const Node& node);
};

}  // namespace warpfuse::nn
