// Plain values: those made only of plain numbers and integers. Such a float is built in float32,
// and built again in float64 where it meets that type. `Node::typing` tells them from the others.
#pragma once

#include "graph/node.hpp"
#include "warpfuse/expr.hpp"

namespace warpfuse {

inline bool is_plain(const Node& node) { return node.typing != Typing::fixed; }
inline Typing typing_of(const Expr& x) { return x.node()->typing; }

/// The same value, no freer in its type than `most`.
Expr limited(const Expr& x, Typing most);
/// The same value, which keeps its type and digits whatever it meets.
inline Expr fixed(const Expr& x) { return limited(x, Typing::fixed); }

/// A float32 Constant that remembers its other digits.
NodePtr plain_constant(double value, Typing typing, Shape shape);
/// Integers or a float64, as a float32 that goes back to them where it meets a float64.
Expr plain_float(const NodePtr& source, Typing typing);

/// The value, with its plain parts computed in float64. A float32 becomes a float64, and any other
/// type stays: a comparison of plain floats must agree with their wide values.
NodePtr in_float64(const NodePtr& node);

/// The node, without what makes it the start of a plain value. The planner wants fixed types.
NodePtr without_typing(const NodePtr& node);

}  // namespace warpfuse
