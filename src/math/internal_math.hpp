// Array math that compositions and gradient rules use, but that has no public name.
#pragma once

#include "graph/node.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {

/// a / (1 + exp(b)), as one operation, whose derivatives stay finite where exp(b) overflows.
Expr logistic(const Expr& a, const Expr& b);

/// a * b + c, rounded once.
Expr multiply_add(const Expr& a, const Expr& b, const Expr& c);

/// `x` in memory, in its turn: done before any later collective starts, and beside earlier ones.
inline Expr materialized(const Expr& x) { return Expr(materialized(x.node())); }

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

/// One element of `array`, at scalar int64 coordinates that are in range. Where the array was
/// computed, this repeats its integer and logical math on scalars. So a mask that was built as
/// `arange(n)[:, None] >= arange(n)` becomes `i >= j`, which tells empty tiles from full ones and
/// reads no memory.
Expr element_of(const Expr& array, const std::vector<Expr>& at);
/// The same at many places, by repeating all its math. The coordinates are int64, of one shape.
Expr sample_of(const Expr& array, const std::vector<Expr>& at);

// What a loop's step, while it is traced, does to random numbers.
namespace random {

/// The numbers of the steps that this thread is tracing, the outermost first.
std::vector<Expr>& step_numbers();

/// An int64 seed that is another in each of those steps. It is left alone by a loop whose number it
/// depends on already.
Expr for_each_step(const Expr& seed);

}  // namespace random
}  // namespace warpfuse
