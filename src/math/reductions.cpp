// Reductions, and the statistics made of them.
#include <fmt/ranges.h>

#include <utility>

#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// What reducing some axes of a shape leaves.
struct Reduced {
  Shape kept;              // with length 1 in their place
  Shape result;            // the same, or without them
  std::int64_t count = 1;  // elements that go into each result

  Reduced(std::string_view operation, const Shape& shape, const Axes& axes, bool keepdims)
      : kept(shape), result(shape) {
    for (const int axis : checked_axes(operation, axes, static_cast<int>(shape.size()))) {
      count *= shape[axis];
      kept[axis] = 1;
      result[axis] = keepdims ? 1 : -1;
    }
    std::erase(result, -1);
  }
};

/// `identity` is the result for no elements, if there is one.
Expr reduce(std::string_view operation, Reduction reduction, const Expr& x, const Axes& axes,
            bool keepdims, std::optional<int> identity = std::nullopt) {
  const Reduced reduced(operation, x.shape(), axes, keepdims);
  const bool gives_position = reduction == Reduction::argmax || reduction == Reduction::argmin;
  const DType dtype = gives_position ? int64 : x.dtype();
  if (reduced.count == 0) {
    if (!identity)
      fail("{}: the shape {} has no elements along the axes reduced", operation, x.shape());
    return filled_like(x, reduced.result, *identity);
  }
  if (reduced.count == 1)
    return gives_position ? zeros(reduced.result, int64) : reshape(x, reduced.result);
  return Expr(
      reshape(make_node(kind::Reduce{reduction}, dtype, reduced.kept, {x.node()}), reduced.result));
}

Expr accumulate(std::string_view operation, Reduction reduction, int identity, const Expr& x,
                const Axes& axes, bool keepdims, std::optional<DType> asked) {
  const DType dtype = asked.value_or(is_float(x.dtype()) ? x.dtype() : int64);
  Expr terms = result_type(x.dtype(), dtype) == dtype ? converted(x, dtype) : astype(x, dtype);
  if (asked) terms = fixed(terms);
  const DType working = is_float(dtype) || dtype == int32 ? dtype : int64;
  return converted(
      reduce(operation, reduction, converted(terms, working), axes, keepdims, identity), dtype);
}

Expr wide_mean(std::string_view operation, const Expr& x, const Axes& axes, bool keepdims) {
  const std::int64_t count = Reduced(operation, x.shape(), axes, keepdims).count;
  if (!is_long_integer(x.dtype())) return sum(widened(x), axes, keepdims) / count;
  // Large integers may cancel, so their exact sum serves wherever it has not wrapped.
  const Expr exact = widened(sum(x, axes, keepdims));
  if (x.dtype() == int32 && std::in_range<std::int32_t>(count)) return exact / count;
  const Expr rough = sum(widened(x), axes, keepdims);
  return where(abs(rough) < 0x1p62, exact, rough) / count;
}

/// The unit in which deviations are measured. The squares of an int64's could overflow a float32.
double deviation_unit(const Expr& x) { return x.dtype() == int64 ? 0x1p32 : 1; }
Expr scaled(const Expr& x, double factor) { return factor == 1 ? x : x * factor; }

/// In squares of the `deviation_unit`.
Expr wide_variance(std::string_view operation, const Expr& x, const Axes& axes, bool keepdims,
                   const Expr& correction) {
  require_broadcast(operation, correction.shape(), {});
  const std::int64_t count = Reduced(operation, x.shape(), axes, keepdims).count;
  const Expr wide = scaled(widened_but_for_a_shift(x, checked_axes(operation, axes, x.ndim())),
                           1 / deviation_unit(x));
  const Expr squares = sum(square(wide - wide_mean(operation, wide, axes, true)), axes, keepdims);
  return squares / converted(maximum(count - correction, 0), wide.dtype());
}

}  // namespace

Expr sum(const Expr& x, const Axes& axis, bool keepdims, std::optional<DType> dtype) {
  return accumulate("sum", Reduction::sum, 0, x, axis, keepdims, dtype);
}
Expr prod(const Expr& x, const Axes& axis, bool keepdims, std::optional<DType> dtype) {
  return accumulate("prod", Reduction::prod, 1, x, axis, keepdims, dtype);
}
Expr max(const Expr& x, const Axes& axis, bool keepdims) {
  return reduce("max", Reduction::max, x, axis, keepdims);
}
Expr min(const Expr& x, const Axes& axis, bool keepdims) {
  return reduce("min", Reduction::min, x, axis, keepdims);
}
Expr argmax(const Expr& x, const Axes& axis, bool keepdims) {
  return reduce("argmax", Reduction::argmax, x, axis, keepdims);
}
Expr argmin(const Expr& x, const Axes& axis, bool keepdims) {
  return reduce("argmin", Reduction::argmin, x, axis, keepdims);
}
Expr all(const Expr& x, const Axes& axis, bool keepdims) {
  return reduce("all", Reduction::min, astype(x, bool_), axis, keepdims, 1);
}
Expr any(const Expr& x, const Axes& axis, bool keepdims) {
  return reduce("any", Reduction::max, astype(x, bool_), axis, keepdims, 0);
}
Expr count_nonzero(const Expr& x, const Axes& axis, bool keepdims) {
  return accumulate("count_nonzero", Reduction::sum, 0, astype(x, bool_), axis, keepdims, int64);
}

Expr mean(const Expr& x, const Axes& axis, bool keepdims) {
  return converted(wide_mean("mean", x, axis, keepdims), float_type(x.dtype()));
}
Expr var(const Expr& x, const Axes& axis, bool keepdims, const Expr& correction) {
  const Expr variance = wide_variance("var", x, axis, keepdims, correction);
  return converted(scaled(variance, deviation_unit(x) * deviation_unit(x)), float_type(x.dtype()));
}
Expr std(const Expr& x, const Axes& axis, bool keepdims, const Expr& correction) {
  const Expr variance = wide_variance("std", x, axis, keepdims, correction);
  return converted(scaled(sqrt(variance), deviation_unit(x)), float_type(x.dtype()));
}

Expr diff(const Expr& x, int axis, int n, const std::optional<Expr>& prepend,
          const std::optional<Expr>& append) {
  axis = checked_axis("diff", axis, x.ndim());
  if (n < 0) fail("diff: the order {} is negative", n);
  if (n == 0) return x;
  Shape edge = x.shape();
  edge[axis] = 1;
  const auto end = [&](const Expr& given) {
    require_fit("diff", given, result_type({x, given}));
    return given.ndim() == 0 ? filled_like(converted(x, result_type({x, given})), edge, given)
                             : given;
  };
  std::vector<Expr> parts = {x};
  if (prepend) parts.insert(parts.begin(), end(*prepend));
  if (append) parts.push_back(end(*append));

  Expr result = concat(parts, axis);
  for (; n > 0 && result.shape()[axis] > 0; --n) {
    const std::int64_t count = result.shape()[axis] - 1;
    const Expr later(slice(result.node(), axis, 1, count));
    const Expr earlier(slice(result.node(), axis, 0, count));
    result = result.dtype() == bool_ ? later != earlier : later - earlier;
  }
  return result;
}

}  // namespace warpfuse
