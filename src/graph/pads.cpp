#include "graph/pads.hpp"

#include <algorithm>

#include "graph/views.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

bool same_node(const NodePtr& a, const NodePtr& b) {
  return a->kind == b->kind && a->shape == b->shape && a->operands == b->operands;
}

/// `x` padded along one axis to `shape`. Pads along other axes join it.
NodePtr padded_along(NodePtr x, const Shape& shape, int axis, std::int64_t before, Edge edge,
                     NodePtr fill = nullptr) {
  kind::Pad pad{Strides(shape.size()), std::vector(shape.size(), Edge::none)};
  if (const auto* inner = x->as<kind::Pad>();
      inner != nullptr && inner->edges[axis] == Edge::none) {
    const NodePtr its = x->operands.size() > 1 ? x->operands[1] : nullptr;
    if (!its || (uniform_source(its) && (!fill || same_fill(*fill, *uniform_source(its))))) {
      pad = *inner;
      if (its) fill = uniform_source(its);
      x = NodePtr(x->operands[0]);
    }
  }
  pad.before[axis] = before;
  pad.edges[axis] = edge;
  std::vector operands{x};
  if (fill) operands.push_back(view(fill, shape, AxisMap(fill->shape.size())));
  return make_node(pad, x->dtype, shape, operands);
}

/// Two parts that are one array's, in the other order.
NodePtr find_roll(const Node& node, int axis, bool moves_up) {
  const Node& longer = *node.operands[moves_up ? 1 : 0];
  if (!longer.is<kind::View>()) return nullptr;
  const std::int64_t cut = node.operands[1]->shape[axis], length = node.shape[axis];
  AxisMap axes = longer.as<kind::View>()->axes;
  for (AxisSource& from : axes) from.start -= from.axis == axis && !moves_up ? cut * from.step : 0;
  const NodePtr whole = view(longer.operands[0], node.shape, axes);
  const bool matches = same_node(node.operands[0], slice(whole, axis, cut, length - cut)) &&
                       same_node(node.operands[1], slice(whole, axis, 0, cut));
  return matches ? padded_along(whole, node.shape, axis, moves_up ? length - cut : -cut, Edge::wrap)
                 : nullptr;
}

/// `values` in the middle of `target`. A middle that is itself such a frame's is set all at once.
NodePtr framed(kind::Pad pad, NodePtr values, const NodePtr& target) {
  if (const auto* inner = values->as<kind::Pad>();
      inner != nullptr && values->operands.size() > 1 &&
      std::ranges::none_of(inner->edges, repeats_array)) {
    AxisMap middle = identity_axes(values->shape.size());
    bool fits = true;
    for (std::size_t axis = 0; axis < middle.size(); ++axis) {
      middle[axis].start = pad.before[axis];
      fits &= pad.edges[axis] == Edge::none || inner->edges[axis] == Edge::none;
    }
    if (fits && same_node(values->operands[1], view(target, values->shape, middle))) {
      for (std::size_t axis = 0; axis < middle.size(); ++axis) {
        pad.before[axis] += inner->before[axis];
        pad.edges[axis] = std::max(pad.edges[axis], inner->edges[axis]);
      }
      values = NodePtr(values->operands[0]);
    }
  }
  return make_node(std::move(pad), target->dtype, target->shape, {values, target});
}

/// The array of this shape that `part` would be a slice of, from `start` along the axis; or null.
NodePtr whole_of(const NodePtr& part, const Shape& shape, int axis, std::int64_t start) {
  if (!part->is<kind::View>()) return nullptr;
  const NodePtr& source = part->operands[0];
  if (source->shape.size() != shape.size()) return nullptr;
  AxisMap axes = identity_axes(shape.size());
  for (int i = 0; i < std::ssize(shape); ++i) {
    axes[i].start = part->as<kind::View>()->axes[i].start - (i == axis ? start : 0);
    if (axes[i].start < 0 || axes[i].start + shape[i] > source->shape[i]) return nullptr;
  }
  return view(source, shape, axes);
}

/// The array that all the parts but `middle` were cut from, where they lie in it; or null.
NodePtr cut_from(const Node& concat, const NodePtr* middle) {
  const int axis = concat.as<kind::Concat>()->axis;
  NodePtr whole;
  std::int64_t start = 0;
  for (const NodePtr& part : concat.operands) {
    if (&part != middle) {
      if (!whole) whole = whole_of(part, concat.shape, axis, start);
      if (!whole || !same_node(part, slice(whole, axis, start, part->shape[axis]))) return nullptr;
    }
    start += part->shape[axis];
  }
  return whole;
}

/// Whether a kernel that computes `values` reads `array` anyway.
bool reads(const NodePtr& values, const Node* array) {
  constexpr int max_visits = 256;
  int visits = 0;
  const Nodes near = topological_order({values}, [&](const Node& node) {
    return &node == array || ++visits > max_visits ||
           !node.is<kind::Map, kind::View, kind::Reshape, kind::Pad>();
  });
  return std::ranges::count(near, array, &NodePtr::get) > 0;
}

NodePtr from_concat(const Node& node) {
  if (NodePtr whole = cut_from(node, nullptr)) return whole;
  const int axis = node.as<kind::Concat>()->axis;
  const auto length_of = [&](const NodePtr& part) { return part->shape[axis]; };
  const Nodes& parts = node.operands;
  const auto middle = std::ranges::max_element(parts, {}, length_of);
  if (middle - parts.begin() > 1 || parts.end() - middle > 2) return nullptr;
  const NodePtr& x = *middle;
  const NodePtr first = middle != parts.begin() ? parts.front() : nullptr;
  const NodePtr last = middle + 1 != parts.end() ? parts.back() : nullptr;
  const std::int64_t length = length_of(x);
  const std::int64_t before = first ? length_of(first) : 0, after = last ? length_of(last) : 0;
  if (std::max(before, after) > std::min<std::int64_t>(max_reach, length - 1)) return nullptr;

  if (NodePtr roll = parts.size() == 2 ? find_roll(node, axis, before > 0) : nullptr) return roll;
  for (const Edge edge : {Edge::wrap, Edge::symmetric, Edge::reflect, Edge::nearest}) {
    const auto [sign, below, above] = Rim::of(edge, length);
    if ((!first || same_node(first, slice(x, axis, below - sign * before, before, sign))) &&
        (!last || same_node(last, slice(x, axis, above + sign * length, after, sign)))) {
      return padded_along(x, node.shape, axis, before, edge);
    }
  }
  // An assignment to a slice. A Pad reads all of its surround, and a Concat only the ends.
  if (const NodePtr target = cut_from(node, &x);
      target && node.dtype != bool_ && reads(x, (first ? first : last)->operands[0].get())) {
    kind::Pad pad{Strides(node.shape.size()), std::vector(node.shape.size(), Edge::none)};
    pad.before[axis] = before;
    pad.edges[axis] = Edge::surround;
    return framed(std::move(pad), x, target);
  }
  const NodePtr fill = uniform_source(parts[first ? 0 : 1]),
                other = last ? uniform_source(last) : fill;
  if (!fill || !other || !same_fill(*fill, *other)) return nullptr;
  return padded_along(x, node.shape, axis, before, Edge::surround, fill);
}

/// One that leaves out only a thin shell; or a thicker one, if its values read the target, and so
/// would have to be stored before they could overwrite it.
NodePtr from_scatter(const Node& node) {
  const auto& how = *node.as<kind::Scatter>();
  const NodePtr& target = node.operands[0];
  NodePtr values = node.operands[1];
  if (node.operands.size() > 2 || how.serial >= 0 || node.dtype == bool_ ||
      values->shape.size() != node.shape.size() || 2 * values->size() < node.size()) {
    return nullptr;
  }
  kind::Pad pad;
  bool is_thin = true;
  for (int axis = 0; const AxisSource& to : how.axes) {
    const std::int64_t margins = node.shape[axis] - values->shape[axis];
    const bool runs_along = values->shape[axis] == 1 || (to.axis == axis && to.step == 1);
    if (!runs_along) return nullptr;
    is_thin &= std::max(to.start, margins - to.start) <= max_reach;
    pad.before.push_back(to.start);
    pad.edges.push_back(margins > 0 ? Edge::surround : Edge::none);
    ++axis;
  }
  if (!is_thin && !reads(values, target.get())) return nullptr;
  if (how.update == Update::add) {
    values = make_node(kind::Map{Op::add}, node.dtype, values->shape,
                       {view(target, values->shape, how.axes), values});
  }
  return framed(std::move(pad), values, target);
}

}  // namespace

NodePtr find_pad(const NodePtr& node) {
  const NodePtr pad = node->is<kind::Concat>()    ? from_concat(*node)
                      : node->is<kind::Scatter>() ? from_scatter(*node)
                                                  : nullptr;
  return pad ? pad : node;
}

NodePtr without_pad(const NodePtr& node) {
  const auto* pad = node->as<kind::Pad>();
  if (pad == nullptr) return node;
  Expr x(node->operands[0]), inside = true;
  for (int axis = 0; axis < x.ndim(); ++axis) {
    const std::int64_t length = x.shape()[axis];
    const auto [sign, below, above] = Rim::of(pad->edges[axis], length);
    const Expr at = arange(node->shape[axis]) - pad->before[axis];
    const Expr source =
        where(at < 0, below + sign * at, where(at >= length, above + sign * at, at));
    x = take(x, source, axis, IndexMode::clip);
    Shape along(x.ndim(), 1);
    along[axis] = -1;
    inside = inside & reshape(source >= 0, along);
  }
  return node->operands.size() > 1 ? where(inside, x, Expr(node->operands[1])).node() : x.node();
}

NodePtr uniform_source(const NodePtr& node) {
  if (node->is<kind::View, kind::Reshape>() && node->operands[0]->size() == 1)
    return node->operands[0];
  return node->is<kind::Constant>() ? node : nullptr;
}

bool same_fill(const Node& a, const Node& b) {
  return &a == &b || (a.is<kind::Constant>() && a.kind == b.kind);
}

Rim Rim::of(Edge edge, std::int64_t length) {
  switch (edge) {
    case Edge::wrap: return {1, length, -length};
    case Edge::reflect: return {-1, 0, 2 * length - 2};
    case Edge::symmetric: return {-1, -1, 2 * length - 1};
    case Edge::nearest: return {0, 0, length - 1};
    default: return {};
  }
}

}  // namespace warpfuse
