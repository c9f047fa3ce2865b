// Running sums, sorting and packing, as array math around two opaque nodes: Scan and Argsort.
#include <fmt/ranges.h>

#include <bit>
#include <cmath>

#include "gradient/custom.hpp"
#include "graph/row_methods.hpp"
#include "math/checks.hpp"
#include "math/promotion.hpp"
#include "support.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

Shape with_length(Shape shape, int axis, std::int64_t length) {
  shape[axis] = length;
  return shape;
}

Expr cumulative(std::string_view operation, Reduction reduction, const Expr& x,
                std::optional<int> given_axis, std::optional<DType> asked, bool include_initial) {
  if (!given_axis && x.ndim() > 1) {
    fail("{}: an array of shape {} needs an axis", operation, x.shape());
  }
  const Expr array = x.ndim() == 0 ? reshape(x, {1}) : x;
  const int axis = checked_axis(operation, given_axis.value_or(0), array.ndim());
  const DType dtype = asked.value_or(is_float(x.dtype()) ? x.dtype() : int64);
  Expr result =
      result_type(x.dtype(), dtype) == dtype ? converted(array, dtype) : astype(array, dtype);
  if (asked) result = fixed(result);
  if (array.size() > 0 && array.shape()[axis] > 1) {
    const DType working = is_float(dtype) || dtype == int32 ? compute_type(dtype) : int64;
    const Expr terms = moveaxis(converted(result, working), axis, -1);
    const Expr scanned(opaque_results(kind::Scan{reduction}, {terms.node()})[0]);
    result = converted(moveaxis(scanned, -1, axis), dtype);
  }
  if (!include_initial) return result;
  const int initial = reduction == Reduction::prod ? 1 : 0;
  return concat({filled_like(result, with_length(array.shape(), axis, 1), initial), result}, axis);
}

/// `x` with `axis` last, if its positions fit in an int32.
Expr sortable(std::string_view operation, const Expr& x, int axis) {
  const std::int64_t length = x.shape()[checked_axis(operation, axis, x.ndim())];
  if (!std::in_range<std::int32_t>(length)) {
    fail("{}: the axis has {} elements, and the limit is 2^31 - 1", operation, length);
  }
  return moveaxis(x, axis, -1);
}

/// Where the first `kept` elements of each sorted row come from, as int32.
Expr order_of(const Expr& rows, bool descending, std::int64_t kept) {
  const Shape shape = with_length(rows.shape(), rows.ndim() - 1, kept);
  if (element_count(shape) == 0 || rows.shape().back() == 1) return zeros(shape, int32);
  return Expr(opaque_results(kind::Argsort{descending, kept}, {rows.node()})[0]);
}

/// Zeros with `length` along the last axis of `places`, and `values` where that says: at distinct
/// places, or nowhere for -1. `values` may have further axes.
Expr put_among_zeros(const Expr& values, const Expr& places, std::int64_t length) {
  const int last = places.ndim() - 1;
  Expr target = filled_like(values, with_length(values.shape(), last, length), 0);
  if (values.size() == 0) return target;
  std::vector<Index> indices;
  for (int axis = 0; axis < last; ++axis) {
    const std::int64_t count = places.shape()[axis];
    indices.emplace_back(reshape(arange(count), with_length(Shape(last + 1, 1), axis, count)));
  }
  indices.emplace_back(places);
  return At(target, indices).set(values, IndexMode::drop, true);
}

/// No element is taken twice, so the gradient needs none of a gather's atomic sums.
Expr in_order(const Expr& rows, const Expr& order) {
  Expr values = take_along_axis(rows, order, -1, IndexMode::clip);
  if (!is_float(rows.dtype())) return values;
  return with_rule({{values}, {order}}, {rows}, [&](const Exprs& kept, const Exprs& cotangents) {
    return Exprs{put_among_zeros(cotangents[0], kept[0], rows.shape().back())};
  })[0];
}

Expr lowest_of(DType dtype) {
  if (dtype == bool_) return false;
  if (!is_float(dtype)) return iinfo(dtype).min;
  return dtype == float8_e4m3fn ? finfo(dtype).min : -INFINITY;
}

/// The positions of each row's `k` largest. Those lie in the `k` chunks with the largest maxima, so
/// a long row is read once, and only the maxima and those chunks are sorted.
Expr largest_of(const Expr& rows, std::int64_t k) {
  const std::int64_t length = rows.shape().back();
  if (k == 1) return argmax(rows, -1, true);
  const bool worth_launches = length > max_block_sort || (length > 256 && rows.size() > 1 << 22);
  if (!worth_launches || k == 0 || rows.size() == 0 || 16 * k > length) {
    return order_of(rows, true, k);
  }
  const auto width =
      static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(std::sqrt(length / k))));
  const std::int64_t count = rows.size() / length, chunks = ceil_div(length, width);
  const Expr padded = pad(reshape(rows, {count, length}), {{0, 0}, {0, chunks * width - length}},
                          "constant", lowest_of(rows.dtype()));
  const Expr best = largest_of(max(reshape(padded, {count, chunks, width}), -1), k);
  // In the row's own order, so that ties still go to the first.
  const Expr starts = sort(astype(best, int32)) * width;
  const Expr places = reshape(expand_dims(starts, -1) + arange(width), {count, k * width});
  const Expr winners = largest_of(take_along_axis(padded, places, -1, IndexMode::clip), k);
  return reshape(take_along_axis(places, winners, -1, IndexMode::clip),
                 with_length(rows.shape(), rows.ndim() - 1, k));
}

}  // namespace

Expr cumulative_sum(const Expr& x, std::optional<int> axis, std::optional<DType> dtype,
                    bool include_initial) {
  return cumulative("cumulative_sum", Reduction::sum, x, axis, dtype, include_initial);
}

Expr cumulative_prod(const Expr& x, std::optional<int> axis, std::optional<DType> dtype,
                     bool include_initial) {
  return cumulative("cumulative_prod", Reduction::prod, x, axis, dtype, include_initial);
}

Expr sort(const Expr& x, int axis, bool descending) {
  const Expr rows = sortable("sort", x, axis);
  return moveaxis(in_order(rows, order_of(rows, descending, rows.shape().back())), -1, axis);
}

Expr argsort(const Expr& x, int axis, bool descending) {
  const Expr rows = sortable("argsort", x, axis);
  return moveaxis(astype(order_of(rows, descending, rows.shape().back()), int64), -1, axis);
}

std::pair<Expr, Expr> top_k(const Expr& x, std::int64_t k, int axis) {
  const Expr rows = sortable("top_k", x, axis);
  if (k < 0 || k > rows.shape().back()) {
    fail("top_k: k is {}, but axis {} of the shape {} has {} elements", k, axis, x.shape(),
         rows.shape().back());
  }
  const Expr order = largest_of(rows, k);
  return {moveaxis(in_order(rows, order), -1, axis), moveaxis(astype(order, int64), -1, axis)};
}

std::pair<Expr, Expr> compress(const Expr& condition, const Expr& x, int axis) {
  const Shape& shape = condition.shape();
  if (condition.ndim() > x.ndim() || !std::equal(shape.begin(), shape.end(), x.shape().begin())) {
    fail("compress: the shape of x, {}, must begin with the condition's, {}", x.shape(), shape);
  }
  axis = checked_axis("compress", axis, condition.ndim());
  const int last = condition.ndim() - 1;
  const std::int64_t length = shape[axis];
  const Expr kept = moveaxis(astype(condition, bool_), axis, last);
  const Expr ranks =
      cumulative_sum(kept, last, std::in_range<std::int32_t>(length) ? int32 : int64);
  const Expr values = put_among_zeros(moveaxis(x, axis, last), where(kept, ranks - 1, -1), length);
  const Expr count = length > 0 ? astype(ranks(ellipsis, -1), int64) : count_nonzero(kept, last);
  return {moveaxis(values, last, axis), count};
}

}  // namespace warpfuse
