#include "graph/views.hpp"

#include <algorithm>
#include <optional>

namespace warpfuse {
namespace {

/// The reshape as a view, if it only adds and drops axes of length 1.
std::optional<AxisMap> reshape_as_view(const Shape& from, const Shape& to) {
  if (element_count(from) != element_count(to)) return std::nullopt;
  AxisMap axes(from.size());
  int next = 0;
  for (std::size_t axis = 0; axis < from.size(); ++axis) {
    if (from[axis] == 1) continue;
    while (to[next] == 1) ++next;
    if (to[next] != from[axis]) return std::nullopt;
    axes[axis] = {.step = 1, .axis = next++};
  }
  return axes;
}

/// How the node reads its operand, if a view can say it.
std::optional<AxisMap> as_view(const Node& node) {
  if (const auto* view = node.as<kind::View>()) return view->axes;
  if (node.is<kind::Reshape>()) return reshape_as_view(node.operands[0]->shape, node.shape);
  return std::nullopt;
}

AxisMap compose(AxisMap inner, const AxisMap& outer) {
  for (AxisSource& source : inner) {
    if (source.axis < 0) continue;
    const AxisSource& via = outer[source.axis];
    source = {source.start + source.step * via.start, source.step * via.step, via.axis};
  }
  return inner;
}

}  // namespace

AxisMap identity_axes(std::size_t rank) {
  AxisMap axes(rank);
  for (int axis = 0; AxisSource& source : axes) source = {.step = 1, .axis = axis++};
  return axes;
}

AxisMap without_unit_axes(AxisMap axes, const Shape& shape) {
  for (AxisSource& source : axes) {
    if (source.axis < 0 || source.step == 0 || shape[source.axis] == 1) {
      source = {.start = source.start, .index = source.index};
    }
  }
  return axes;
}

bool keeps_rows(const AxisMap& axes, const Shape& source) {
  const AxisMap same = without_unit_axes(identity_axes(source.size()), source);
  return std::equal(axes.begin(), axes.end() - 1, same.begin());
}

bool keeps_axes(const Node& node) {
  const auto* view = node.as<kind::View>();
  if (view == nullptr) return false;
  const Shape& source = node.operands[0]->shape;
  std::vector<bool> taken(node.shape.size());
  for (std::size_t axis = 0; axis < source.size(); ++axis) {
    const AxisSource& from = view->axes[axis];
    if (source[axis] == 1) continue;
    if (from.step != 1 || from.axis < 0 || taken[from.axis]) return false;
    if (node.shape[from.axis] != source[axis]) return false;
    taken[from.axis] = true;
  }
  return true;
}

bool transposes(const Node& node) {
  const auto* view = node.as<kind::View>();
  return view != nullptr && !view->axes.empty() &&
         view->axes.back().axis == std::ssize(node.shape) - 2;
}

NodePtr constant(Number value, DType dtype, Shape shape) {
  const auto typed = [&](auto number) -> Number {
    if (dtype == float64) return static_cast<double>(number);
    if (is_float(dtype)) return static_cast<double>(static_cast<float>(number));
    return dtype == bool_ ? std::int64_t{number != 0} : static_cast<std::int64_t>(number);
  };
  return make_node(kind::Constant{std::visit(typed, value)}, dtype, std::move(shape));
}

NodePtr view(const NodePtr& x, const Shape& shape, AxisMap axes) {
  check_shape("view", shape);
  if (x->is<kind::Constant>()) return make_node(x->kind, x->dtype, shape);
  if (element_count(shape) == 0) return make_node(kind::View{}, x->dtype, shape, {x});
  axes = without_unit_axes(std::move(axes), shape);
  if (const auto inner = as_view(*x)) return view(x->operands[0], shape, compose(*inner, axes));
  if (axes == reshape_as_view(x->shape, shape)) return reshape(x, shape);
  return make_node(kind::View{std::move(axes)}, x->dtype, shape, {x});
}

NodePtr reshape(const NodePtr& x, const Shape& shape) {
  if (shape == x->shape) return x;
  if (x->is<kind::Constant>()) return make_node(x->kind, x->dtype, shape);
  if (x->is<kind::Reshape>()) return reshape(x->operands[0], shape);
  if (x->is<kind::View>()) {
    if (const auto axes = reshape_as_view(x->shape, shape)) return view(x, shape, *axes);
  }
  return make_node(kind::Reshape{}, x->dtype, shape, {x});
}

NodePtr with_views_merged(const NodePtr& node) {
  if (node->is<kind::Reshape>()) return reshape(node->operands[0], node->shape);
  const auto* how = node->as<kind::View>();
  return how != nullptr ? view(node->operands[0], node->shape, how->axes) : node;
}

NodePtr broadcast(const NodePtr& x, const Shape& shape) {
  if (shape == x->shape) return x;
  const int added = static_cast<int>(shape.size() - x->shape.size());
  AxisMap axes(x->shape.size());
  for (int axis = 0; axis < std::ssize(axes); ++axis) {
    if (x->shape[axis] != 1) axes[axis] = {.step = 1, .axis = added + axis};
  }
  return view(x, shape, std::move(axes));
}

NodePtr slice(const NodePtr& x, int axis, std::int64_t start, std::int64_t count,
              std::int64_t step) {
  Shape shape = x->shape;
  shape[axis] = count;
  AxisMap axes = identity_axes(shape.size());
  axes[axis] = {start, step, axis};
  return view(x, shape, std::move(axes));
}

NodePtr join(Nodes parts, int axis) {
  NodePtr first = parts.front();
  std::erase_if(parts, [&](const NodePtr& part) { return part->shape[axis] == 0; });
  if (parts.empty()) return first;
  // Too many parts for one node make a tree, a level at a time.
  while (parts.size() > 1) {
    Nodes joined;
    for (auto from = parts.begin(); from != parts.end();) {
      const auto to =
          from + std::min<std::ptrdiff_t>(kind::Concat::max_operands, parts.end() - from);
      Shape shape = first->shape;
      shape[axis] = 0;
      for (auto part = from; part != to; ++part) shape[axis] += (*part)->shape[axis];
      joined.push_back(
          to - from == 1 ? *from : make_node(kind::Concat{axis}, first->dtype, shape, {from, to}));
      from = to;
    }
    parts = std::move(joined);
  }
  return parts.front();
}

}  // namespace warpfuse
