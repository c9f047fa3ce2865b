// Functions that rearrange elements.
#include <fmt/ranges.h>

#include <algorithm>

#include "graph/scalar_math.hpp"
#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

Expr flattened(const Expr& x) { return reshape(x, {x.size()}); }

NodePtr reversed(const NodePtr& x, int axis) {
  return slice(x, axis, x->shape[axis] - 1, x->shape[axis], -1);
}

/// Repeats the whole axis `count` times, or else each of its elements.
NodePtr repeated(std::string_view operation, const NodePtr& x, int axis, std::int64_t count,
                 bool whole) {
  if (count == 1) return x;
  const auto length = x->shape.begin() + axis;
  // Four axes serve any rank: those before, the copies and the axis itself, and those after.
  Shape single = {element_count({x->shape.begin(), length}), *length,
                  element_count({length + 1, x->shape.end()})};
  const int copies = whole ? 1 : 2;
  single.insert(single.begin() + copies, 1);
  Shape several = single;
  several[copies] = count;
  check_shape(operation, several);
  Shape shape = x->shape;
  shape[axis] *= count;
  return reshape(broadcast(reshape(x, single), several), shape);
}

/// The `width` elements that `pad` puts after the end of an axis, in any mode but "constant".
NodePtr margin(const NodePtr& x, int axis, std::int64_t width, std::string_view mode) {
  const std::int64_t length = x->shape[axis];
  if (width == 0) return slice(x, axis, 0, 0);
  if (length == 0) fail("pad: mode '{}' cannot extend empty axis {} of {}", mode, axis, x->shape);
  if (mode == "edge" || length == 1) return slice(x, axis, length - 1, width, 0);

  NodePtr period = x;
  if (mode != "wrap") {
    const int skip = mode == "reflect" ? 1 : 0;  // whether the ends are left out of their mirrors
    period = slice(reversed(x, axis), axis, skip, length - skip);
    if (width > length - skip) period = join({period, slice(x, axis, skip, length - skip)}, axis);
  }
  return slice(repeated("pad", period, axis, ceil_div(width, period->shape[axis]), true), axis, 0,
               width);
}

Expr joined(std::string_view operation, const std::vector<Expr>& arrays, int axis) {
  const Shape& first = arrays.front().shape();
  const DType dtype = common_type(arrays);
  Nodes parts;
  for (const Expr& array : arrays) {
    Shape shape = array.shape();
    if (shape.size() == first.size()) shape[axis] = first[axis];
    if (shape != first) {
      fail("{}: the shapes {} and {} differ on more than axis {}", operation, first, array.shape(),
           axis);
    }
    parts.push_back(converted(array, dtype).node());
  }
  return Expr(join(std::move(parts), axis));
}

}  // namespace

Shape broadcast_shapes(const std::vector<Shape>& shapes) {
  Shape result;
  for (const Shape& shape : shapes) {
    check_shape("broadcast", shape);
    result = common_shape("broadcast", result, shape);
  }
  return result;
}

Expr broadcast_to(const Expr& x, const Shape& shape) {
  check_shape("broadcast_to", shape);
  require_broadcast("broadcast_to", x.shape(), shape);
  return Expr(broadcast(x.node(), shape));
}

std::vector<Expr> broadcast_arrays(const std::vector<Expr>& arrays) {
  Shape shape;
  for (const Expr& array : arrays) shape = common_shape("broadcast_arrays", shape, array.shape());
  std::vector<Expr> results = arrays;
  for (Expr& array : results) array = broadcast_to(array, shape);
  return results;
}

Expr reshape(const Expr& x, Shape shape) {
  Shape resolved = shape;
  const auto unknown = std::ranges::find(resolved, -1);
  if (unknown != resolved.end()) *unknown = 1;
  if (std::ranges::count(shape, -1) > 1) fail("reshape: {} has more than one length of -1", shape);
  check_shape("reshape", resolved);
  const std::int64_t known = element_count(resolved);
  if (unknown != resolved.end() && known > 0) *unknown = x.size() / known;
  if (element_count(resolved) != x.size() || (unknown != resolved.end() && known == 0)) {
    fail("reshape: the shape {} cannot become {}", x.shape(), shape);
  }
  return Expr(reshape(x.node(), resolved));
}

Expr expand_dims(const Expr& x, const Axes& axis) {
  if (!axis.list()) fail("expand_dims: no axis is given");
  const int rank = x.ndim() + static_cast<int>(axis.list()->size());
  std::vector<int> added = checked_axes("expand_dims", axis, rank);
  std::ranges::sort(added);
  Shape shape = x.shape();
  for (const int position : added) shape.insert(shape.begin() + position, 1);
  check_shape("expand_dims", shape);
  return Expr(reshape(x.node(), shape));
}

Expr squeeze(const Expr& x, const Axes& axis) {
  Shape shape = x.shape();
  for (const int position : checked_axes("squeeze", axis, x.ndim())) {
    if (shape[position] == 1) {
      shape[position] = -1;
    } else if (axis.list()) {
      fail("squeeze: axis {} of the shape {} does not have length 1", position, x.shape());
    }
  }
  std::erase(shape, -1);
  return Expr(reshape(x.node(), shape));
}

Expr permute_dims(const Expr& x, const std::vector<int>& axes) {
  if (std::ssize(axes) != x.ndim()) {
    fail("permute_dims: {} is not an order of the axes of the shape {}", axes, x.shape());
  }
  Shape shape;
  AxisMap sources(axes.size());
  for (const int axis : checked_axes("permute_dims", axes, x.ndim())) {
    sources[axis] = {.step = 1, .axis = static_cast<int>(shape.size())};
    shape.push_back(x.shape()[axis]);
  }
  return Expr(view(x.node(), shape, std::move(sources)));
}

Expr moveaxis(const Expr& x, const Axes& source, const Axes& destination) {
  const std::vector<int> from = checked_axes("moveaxis", source, x.ndim());
  const std::vector<int> to = checked_axes("moveaxis", destination, x.ndim());
  if (from.size() != to.size()) fail("moveaxis: the axes {} and {} differ in number", from, to);
  std::vector<int> order(x.ndim(), -1);
  for (std::size_t i = 0; i < from.size(); ++i) order[to[i]] = from[i];
  for (int axis = 0; axis < x.ndim(); ++axis) {
    if (std::ranges::count(from, axis) == 0) *std::ranges::find(order, -1) = axis;
  }
  return permute_dims(x, order);
}

Expr matrix_transpose(const Expr& x) {
  require_rank("matrix_transpose", x, 2);
  return moveaxis(x, -1, -2);
}

Expr flip(const Expr& x, const Axes& axis) {
  NodePtr node = x.node();
  for (const int position : checked_axes("flip", axis, x.ndim())) node = reversed(node, position);
  return Expr(node);
}

Expr concat(const std::vector<Expr>& arrays, std::optional<int> axis) {
  if (arrays.empty()) fail("concat: there are no arrays");
  if (axis) return joined("concat", arrays, checked_axis("concat", *axis, arrays.front().ndim()));
  std::vector<Expr> flat = arrays;
  for (Expr& array : flat) array = flattened(array);
  return joined("concat", flat, 0);
}

Expr stack(const std::vector<Expr>& arrays, int axis) {
  if (arrays.empty()) fail("stack: there are no arrays");
  axis = checked_axis("stack", axis, arrays.front().ndim() + 1);
  const DType dtype = common_type(arrays);
  std::vector<Expr> slabs;
  for (const Expr& array : arrays) {
    if (array.shape() != arrays.front().shape()) {
      fail("stack: the shapes {} and {} differ", arrays.front().shape(), array.shape());
    }
    require_fit("stack", array, dtype);
    slabs.push_back(expand_dims(converted(array, dtype), axis));
  }
  return joined("stack", slabs, axis);
}

std::vector<Expr> unstack(const Expr& x, int axis) {
  const Expr leading = moveaxis(x, checked_axis("unstack", axis, x.ndim()), 0);
  std::vector<Expr> slabs;
  slabs.reserve(leading.shape()[0]);
  for (std::int64_t i = 0; i < leading.shape()[0]; ++i) slabs.push_back(leading[i]);
  return slabs;
}

Expr roll(const Expr& x, const std::vector<std::int64_t>& shift, const Axes& axis) {
  if (!axis.list()) return reshape(roll(flattened(x), shift, 0), x.shape());
  const std::vector<int>& axes = *axis.list();
  if (shift.size() != axes.size() && shift.size() != 1 && axes.size() != 1) {
    fail("roll: the shifts {} and the axes {} differ in number", shift, axes);
  }
  NodePtr node = x.node();
  for (std::size_t i = 0; i < (shift.size() == 1 ? axes.size() : shift.size()); ++i) {
    const int along = checked_axis("roll", axes[i % axes.size()], x.ndim());
    const std::int64_t length = x.shape()[along];
    const std::int64_t moved = scalar::divmod(shift[i % shift.size()], length).remainder;
    node = join({slice(node, along, length - moved, moved), slice(node, along, 0, length - moved)},
                along);
  }
  return Expr(node);
}

Expr roll(const Expr& x, std::int64_t shift, const Axes& axis) {
  return roll(x, std::vector{shift}, axis);
}

Expr repeat(const Expr& x, std::int64_t repeats, std::optional<int> axis) {
  if (repeats < 0) fail("repeat: the count {} is negative", repeats);
  if (!axis) return repeat(flattened(x), repeats, 0);
  return Expr(
      repeated("repeat", x.node(), checked_axis("repeat", *axis, x.ndim()), repeats, false));
}

Expr tile(const Expr& x, const std::vector<std::int64_t>& repetitions) {
  check_shape("tile", repetitions);
  Shape shape = x.shape();
  if (shape.size() < repetitions.size()) {
    shape.insert(shape.begin(), repetitions.size() - shape.size(), 1);
  }
  NodePtr node = reshape(x.node(), shape);
  int axis = static_cast<int>(shape.size() - repetitions.size());
  for (const std::int64_t count : repetitions) node = repeated("tile", node, axis++, count, true);
  return Expr(node);
}

Expr pad(const Expr& x, const PadWidth& pad_width, std::string_view mode,
         const Expr& constant_values) {
  static constexpr std::array<std::string_view, 5> modes = {"constant", "edge", "reflect",
                                                            "symmetric", "wrap"};
  if (std::ranges::count(modes, mode) == 0) {
    fail("pad: the mode '{}' is none of {}", mode, fmt::join(modes, ", "));
  }
  if (pad_width.size() != 1 && std::ssize(pad_width) != x.ndim()) {
    fail("pad: there are {} pairs of widths for the shape {}", pad_width.size(), x.shape());
  }
  require_broadcast("pad", constant_values.shape(), {});
  require_fit("pad", constant_values, x.dtype());

  NodePtr node = x.node();
  for (int axis = 0; axis < x.ndim(); ++axis) {
    const auto [before, after] = pad_width[axis % pad_width.size()];
    if (before < 0 || after < 0)
      fail("pad: the widths {} and {} must not be negative", before, after);
    const auto extension = [&](const NodePtr& from, std::int64_t width) {
      Shape shape = from->shape;
      shape[axis] = width;
      check_shape("pad", shape);
      return mode == "constant" ? filled_like(x, shape, constant_values).node()
                                : margin(from, axis, width, mode);
    };
    node = join(
        {reversed(extension(reversed(node, axis), before), axis), node, extension(node, after)},
        axis);
  }
  return Expr(node);
}

}  // namespace warpfuse
