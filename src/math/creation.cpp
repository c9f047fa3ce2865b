// Arrays made from numbers and positions.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

Expr positions(std::string_view operation, std::int64_t count) {
  check_shape(operation, {count});
  return Expr(make_node(kind::Iota{}, int64, {count}));
}

/// Each element's column minus its row: the diagonal that it lies on.
Expr diagonals(std::string_view operation, std::int64_t rows, std::int64_t columns) {
  return positions(operation, columns) - positions(operation, rows)(Slice{}, newaxis);
}

Expr diagonals_of(std::string_view operation, const Expr& x) {
  require_rank(operation, x, 2);
  return diagonals(operation, x.shape()[x.ndim() - 2], x.shape().back());
}

std::int64_t range_length(const Expr& start, const Expr& stop, const Expr& step) {
  for (const Expr* bound : {&start, &stop, &step}) {
    if (!known_value(*bound) || bound->ndim() != 0) {
      fail(
          "arange: start, stop and step decide a shape, so they cannot be traced values, which "
          "arrays and float arguments are");
    }
  }
  const double from = *known_double(start);
  const double to = *known_double(stop);
  const double by = *known_double(step);
  double length = std::ceil((to - from) / by);
  if (by == 0 || !(length < 0x1p59)) {
    fail("arange: cannot count from {} to {} in steps of {}", from, to, by);
  }
  if (is_float(common_type(std::array{start, stop, step}))) {
    return static_cast<std::int64_t>(std::max(length, 0.0));
  }
  // Doubles cannot tell large integers apart.
  const auto exact = [](const Expr& x) -> std::uint64_t {
    return std::get<std::int64_t>(*known_value(x));
  };
  const std::uint64_t low = exact(by > 0 ? start : stop);
  const std::uint64_t high = exact(by > 0 ? stop : start);
  if (static_cast<std::int64_t>(low) >= static_cast<std::int64_t>(high)) return 0;
  return static_cast<std::int64_t>((high - low - 1) / (by > 0 ? exact(step) : -exact(step)) + 1);
}

}  // namespace

Expr asarray(const Expr& x, std::optional<DType> dtype) {
  if (!dtype) return Expr(x.node());
  if (!x.is_weak() && x.dtype() == dtype) return fixed(x);
  require_fit("asarray", x, *dtype);
  return astype(x, *dtype);
}

Expr asarray(const std::vector<Expr>& elements, std::optional<DType> dtype) {
  if (elements.empty()) return zeros({0}, dtype);
  if (std::ssize(elements) > max_list_elements) {
    fail("asarray: the list has {} elements, and the limit is {}; pass it as an array argument",
         elements.size(), max_list_elements);
  }
  const DType type = dtype.value_or(common_type(elements));
  Nodes parts;
  for (const Expr& element : elements) {
    if (element.ndim() != 0) fail("asarray: an element has the shape {}", element.shape());
    const bool is_open = !dtype && type == float32;
    const Expr typed = is_open ? converted(element, type) : asarray(element, type);
    parts.push_back(reshape(typed.node(), {1}));
  }
  return Expr(join(std::move(parts), 0));
}

Expr asarray(std::initializer_list<Expr> elements, std::optional<DType> dtype) {
  return asarray(std::vector(elements), dtype);
}

Expr full(const Shape& shape, const Expr& fill_value, std::optional<DType> dtype) {
  check_shape("full", shape);
  require_broadcast("full", fill_value.shape(), shape);
  if (dtype) require_fit("full", fill_value, *dtype);
  // Sums often start from such an array, and must not become narrow.
  return Expr(broadcast(limited(asarray(fill_value, dtype), Typing::widens).node(), shape));
}

Expr zeros(const Shape& shape, std::optional<DType> dtype) {
  check_shape("zeros", shape);
  return dtype ? full(shape, 0, dtype) : full(shape, 0.0);
}
Expr ones(const Shape& shape, std::optional<DType> dtype) {
  check_shape("ones", shape);
  return dtype ? full(shape, 1, dtype) : full(shape, 1.0);
}
Expr empty(const Shape& shape, std::optional<DType> dtype) { return zeros(shape, dtype); }

Expr full_like(const Expr& x, const Expr& fill_value, std::optional<DType> dtype) {
  if (dtype) return full(x.shape(), fill_value, dtype);
  require_broadcast("full", fill_value.shape(), x.shape());
  require_fit("full", fill_value, x.dtype());
  return limited(filled_like(x, x.shape(), fill_value), Typing::widens);
}
Expr zeros_like(const Expr& x, std::optional<DType> dtype) { return full_like(x, 0, dtype); }
Expr ones_like(const Expr& x, std::optional<DType> dtype) { return full_like(x, 1, dtype); }
Expr empty_like(const Expr& x, std::optional<DType> dtype) { return zeros_like(x, dtype); }

Expr arange(const Expr& start, const std::optional<Expr>& stop, const Expr& step,
            std::optional<DType> dtype) {
  if (!stop) return arange(0, start, step, dtype);
  Expr values = positions("arange", range_length(start, *stop, step));
  const bool fractional = is_float(common_type(std::array{start, *stop, step}));
  if (fractional) values = converted(values, float64);
  if (known_double(step) != 1) values *= step;
  if (known_double(start) != 0) values += start;
  if (dtype) return astype(values, *dtype);
  return fractional ? plain_float(values.node(), Typing::yields) : values;
}

Expr linspace(const Expr& start, const Expr& stop, std::int64_t num, std::optional<DType> dtype,
              bool endpoint) {
  if (start.ndim() != 0 || stop.ndim() != 0) {
    fail("linspace: the ends must be scalars, not of shapes {} and {}", start.shape(),
         stop.shape());
  }
  const Expr position = positions("linspace", num);
  const Expr first = converted(start, float64);
  const Expr last = converted(stop, float64);
  const std::int64_t steps = std::max<std::int64_t>(endpoint ? num - 1 : num, 1);
  const Expr values = where(position == steps, last, first + position * ((last - first) / steps));
  if (dtype) return astype(is_integer(*dtype) ? floor(values) : values, *dtype);
  const Typing of_ends = typing_of(widened(start) + widened(stop));
  return plain_float(values.node(), std::max(of_ends, Typing::widens));
}

Expr eye(std::int64_t n_rows, std::optional<std::int64_t> n_cols, std::int64_t k,
         std::optional<DType> dtype) {
  const Expr hits = diagonals("eye", n_rows, n_cols.value_or(n_rows)) == k;
  return limited(converted(hits, dtype.value_or(float32)), dtype ? Typing::fixed : Typing::widens);
}

Expr tril(const Expr& x, std::int64_t k) { return where(diagonals_of("tril", x) <= k, x, false); }
Expr triu(const Expr& x, std::int64_t k) { return where(diagonals_of("triu", x) >= k, x, false); }

std::vector<Expr> meshgrid(const std::vector<Expr>& arrays, std::string_view indexing) {
  if (indexing != "xy" && indexing != "ij") {
    fail("meshgrid: indexing is 'xy' or 'ij', not '{}'", indexing);
  }
  const int count = static_cast<int>(arrays.size());
  const auto axis_of = [&](int i) { return indexing == "xy" && count > 1 && i < 2 ? 1 - i : i; };
  Shape shape(count);
  for (int i = 0; i < count; ++i) shape[axis_of(i)] = arrays[i].size();
  check_shape("meshgrid", shape);
  std::vector<Expr> grids;
  grids.reserve(count);
  for (int i = 0; i < count; ++i) {
    const NodePtr line = reshape(arrays[i].node(), {arrays[i].size()});
    grids.emplace_back(view(line, shape, {{.step = 1, .axis = axis_of(i)}}));
  }
  return grids;
}

}  // namespace warpfuse
