// Array math that compositions and gradient rules use, but that has no public name.
#pragma once

#include "graph/node.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {

/// a / (1 + exp(b)), as one operation, whose derivatives stay finite where exp(b) overflows.
Expr logistic(const Expr& a, const Expr& b);

/// a * b + c, rounded once.
Expr multiply_add(const Expr& a, const Expr& b, const Expr& c);

/// A sum that keeps the type, as those inside products do.
inline Expr sum_in_type(const Expr& x, const Axes& axes) {
  return is_float(x.dtype()) ? sum(x, axes) : sum(x, axes, false, x.dtype());
}

inline Shape with_matrix(Shape batch, std::int64_t rows, std::int64_t columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}
inline Shape batch_of(const Expr& x) { return {x.shape().begin(), x.shape().end() - 2}; }
inline std::int64_t rows_in(const Expr& x) { return x.shape()[x.ndim() - 2]; }

/// The indices, if a Gather picks one element from each row: `take_along_axis` or `x[arange, i]`.
NodePtr picks(const Node& gather);

/// True at the element that each row of `shape` picks.
Expr is_picked(const Shape& shape, const NodePtr& indices, OutOfRange out_of_range);
/// Zeros but for that element, so that each row sums to what the gather gives.
Expr only_picked(const Expr& x, const NodePtr& indices, OutOfRange out_of_range);

}  // namespace warpfuse
