#pragma once

#include "graph/views.hpp"
#include "warpfuse/expr.hpp"

namespace warpfuse {

/// The places that a Gather or Scatter names, to be read or written in any array of their shape.
struct Places {
  AxisMap axes;  // `index` is a place in `indices`
  OutOfRange out_of_range{};
  Nodes indices;
  Shape target;  // of the array
  Shape shape;   // of the elements named

  explicit Places(const Node& node);

  Expr read(const Expr& array) const;
  Expr update(const Expr& array, Update update, const Expr& values, bool unique = false) const;
};

}  // namespace warpfuse
