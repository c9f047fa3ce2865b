// Matmul nodes with more than two operands, or with operands of other types than their own.
#pragma once

#include <optional>

#include "graph/node.hpp"
#include "warpfuse/expr.hpp"

namespace warpfuse {

/// Matrices, and float32 scales for blocks of them. Scales have the values' batch axes.
struct Factor {
  Expr values;
  std::optional<Expr> scales = std::nullopt;

  Factor mT() const;
  /// values × scales.
  Expr dequantized(DType dtype) const;
};

/// A Matmul node, taken apart. An operand that it lacks has no axes, or is left out.
struct Product {
  static constexpr int first_scales = 2;
  static constexpr int control_operand = 4;

  kind::Matmul how;
  DType dtype{};
  Factor a, b;
  std::optional<Expr> control = std::nullopt;

  static Product of(const Node& node);

  /// Its result, once the operands' batch axes are broadcast against each other.
  Expr result() const;
  /// Whether it has scales, or an operand of another type.
  bool is_quantized() const;
  /// The same product of operands in its own type.
  Product dequantized() const;
};

/// Throws unless the two can be multiplied. `operation` begins the message.
void check_product(std::string_view operation, const Expr& a, const Expr& b);

}  // namespace warpfuse
