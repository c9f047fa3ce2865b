#include "lower/lowering.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "graph/narrow_float.hpp"
#include "graph/pads.hpp"
#include "support.hpp"

namespace warpfuse {

ValueId Lowering::evaluate(const Node& node, At at) {
  if (split_) return builder_.constant(std::int64_t{0}, bool_);
  if (const auto found = values_.find({&node, at}); found != values_.end()) return found->second;
  const auto computed = [&](const auto& kind) -> ValueId {
    if constexpr (requires { compute(node, kind, at); }) return compute(node, kind, at);
    fail("internal error: {} has no place in memory", name(node));
  };
  const std::optional<ValueId> given = supplied(node, at);
  ValueId id = given ? *given : std::visit(computed, node.kind);
  if (around_.rounded.contains(&node) && !node.is<kind::Constant, kind::View, kind::Reshape>()) {
    id = builder_.round(id, node.dtype);
  }
  return values_[{&node, at}] = id;
}

const Place* Lowering::intern(Place place) { return &*places_.insert(std::move(place)).first; }

std::vector<Affine> Lowering::coordinates(const Shape& shape, const Place* place) {
  std::optional<AxisSplit> ignored;
  return coordinates_in(shape, *place, builder_, axes_are_fixed_ ? ignored : split_);
}
ValueId Lowering::flat_position(std::int64_t size, const Place* place) {
  return builder_.position(coordinates({size}, place)[0]);
}

Access Lowering::element_of(const Buffer& buffer, std::int64_t size, At at) {
  Affine index = builder_.fixed(buffer.layout.offset);
  const auto runs = coordinates(buffer.layout.lengths, at.place);
  std::int64_t last = buffer.layout.offset;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    index.add(runs[i], buffer.layout.strides[i]);
    last += (buffer.layout.lengths[i] - 1) * std::max<std::int64_t>(buffer.layout.strides[i], 0);
  }
  return {buffer.address, buffer.dtype, buffer.alignment, size, index, at.guard, last};
}

ValueId Lowering::is_before(Affine index, std::int64_t edge, bool before) {
  index.offset -= edge;
  const ValueId distance = builder_.position(index);
  const ValueId zero = builder_.constant(std::int64_t{0}, int64);
  return before ? builder_.apply(Op::less, bool_, {distance, zero})
                : builder_.apply(Op::less_equal, bool_, {zero, distance});
}

ValueId Lowering::compute(const Node&, const kind::Scalar& scalar, At) {
  return builder_.add(value::Scalar{around_.slots.scalar(scalar.index)}, float64);
}

ValueId Lowering::compute(const Node& node, const kind::Constant& constant, At) {
  return number(node, constant, &node);
}
ValueId Lowering::number(const Node& node, const kind::Constant& constant, const void* origin) {
  Number value = constant.value;
  if (around_.rounded.contains(&node)) {
    value = round_narrow(node.dtype, static_cast<float>(std::get<double>(value)));
  }
  return builder_.constant(value, compute_type(node.dtype), origin);
}

ValueId Lowering::compute(const Node& node, const kind::Iota&, At at) {
  return flat_position(node.size(), at.place);
}

ValueId Lowering::compute(const Node&, const kind::Draw& draw, At) {
  return builder_.add(value::Draw{draw.count}, int64);
}

ValueId Lowering::compute(const Node& node, const kind::Map& map, At at) {
  std::vector<ValueId> operands;
  operands.reserve(node.operands.size());
  for (const NodePtr& operand : node.operands) operands.push_back(evaluate(*operand, at));
  const DType dtype = compute_type(node.dtype);
  if (map.op == Op::copy) return operands[0];
  if (map.op == Op::cast || map.op == Op::convert) return builder_.convert(operands[0], dtype);
  if (map.op == Op::pow &&
      is_float(dtype)) {  // a literal exponent lets the compiler specialise the power
    const Node& exponent = *node.operands[1];
    if (const auto* constant = exponent.as<kind::Constant>()) {
      operands[1] = number(exponent, *constant, nullptr);
    }
  }
  return builder_.apply(map.op, dtype, std::move(operands), around_.approximate.contains(&node));
}

ValueId Lowering::compute(const Node& node, const kind::Materialize&, At at) {
  return evaluate(*node.operands[0], at);
}

ValueId Lowering::compute(const Node& node, const kind::Reshape&, At at) {
  return evaluate(*node.operands[0], at);
}

ValueId Lowering::compute(const Node& node, const kind::View& view, At at) {
  return evaluate(*node.operands[0], follow(node, view.axes, {}, node.shape, at));
}

ValueId Lowering::compute(const Node& node, const kind::Gather& gather, At at) {
  const At from = follow(node, gather.axes, gather.out_of_range, node.shape, at);
  const ValueId found = evaluate(*node.operands[0], from);
  if (from.guard == at.guard) return found;
  const bool or_nan = is_float(node.dtype) && gather.out_of_range != OutOfRange::ignore;
  // A load supplies the missing value itself, at no cost to the places that exist.
  if (const auto* load = builder_[found].as<value::Load>()) {
    if (load->or_nan == or_nan && load->access.guard != no_value) return found;
    if (load->access.guard == from.guard) {
      return builder_.add(value::Load{load->access, or_nan}, builder_[found].dtype);
    }
  }
  const Number missing = is_float(node.dtype) ? Number(or_nan ? NAN : 0.0) : std::int64_t{0};
  const DType dtype = compute_type(node.dtype);
  return builder_.apply(Op::where, dtype, {from.guard, found, builder_.constant(missing, dtype)});
}

/// Each piece is computed under a guard of its own, so that only the right one touches memory.
ValueId Lowering::compute(const Node& node, const kind::Concat& concat, At at) {
  std::vector<Affine> within = coordinates(node.shape, at.place);
  const Affine along = within[concat.axis];
  const Interval range = builder_.range(along);
  ValueId result = no_value;
  std::int64_t end = 0;
  for (const NodePtr& piece : node.operands) {
    const std::int64_t start = std::exchange(end, end + piece->shape[concat.axis]);
    const bool last = end == node.shape[concat.axis];
    if ((end <= range.low && !last) || (start > range.high && result != no_value)) continue;
    const ValueId started = result == no_value ? no_value : is_before(along, start, false);
    const ValueId unfinished = last || end > range.high ? no_value : is_before(along, end);
    within[concat.axis].offset = along.offset - start;
    const ValueId found =
        evaluate(*piece, {intern(place_at(piece->shape, within)),
                          builder_.both(at.guard, builder_.both(started, unfinished))});
    result = result == no_value
                 ? found
                 : builder_.apply(Op::where, compute_type(node.dtype), {started, found, result});
  }
  return result;
}

ValueId Lowering::compute(const Node& node, const kind::Pad&, At at) {
  return padded(node, at, {});
}

std::vector<Affine> Lowering::unpadded(const Node& pad, At at) {
  std::vector<Affine> within = coordinates(pad.shape, at.place);
  for (std::size_t axis = 0; axis < within.size(); ++axis)
    within[axis].offset -= pad.as<kind::Pad>()->before[axis];
  return within;
}

ValueId Lowering::padded(const Node& node, At at, std::optional<ValueId> interior) {
  const kind::Pad& pad = *node.as<kind::Pad>();
  const Node& source = *node.operands[0];
  std::vector<Affine> within = unpadded(node, at);
  ValueId inside = interior.value_or(no_value);
  for (std::size_t axis = 0; axis < within.size() && !interior; ++axis) {
    if (pad.edges[axis] == Edge::none) continue;
    const Affine along = within[axis];
    const Interval range = builder_.range(along);
    const std::int64_t length = source.shape[axis];
    const Rim rim = Rim::of(pad.edges[axis], length);
    for (const bool below : {true, false}) {
      if (below ? range.low >= 0 : range.high < length) continue;
      const ValueId stays = is_before(along, below ? 0 : length, !below);
      if (pad.edges[axis] == Edge::surround) {
        inside = builder_.both(inside, stays);
        continue;
      }
      Affine repeated = builder_.fixed(below ? rim.below : rim.above);
      repeated.add(along, rim.sign);
      const ValueId either = builder_.apply(
          Op::where, int64, {stays, builder_.position(within[axis]), builder_.position(repeated)});
      (within[axis] = builder_.fixed(0)).terms.push_back({either, 1});
    }
  }
  const ValueId found =
      evaluate(source, {intern(place_at(source.shape, within)), builder_.both(at.guard, inside)});
  if (inside == no_value) return found;
  return builder_.apply(Op::where, compute_type(node.dtype),
                        {inside, found, evaluate(*node.operands[1], at)});
}

Lowering::At Lowering::follow(const Node& node, const std::vector<AxisSource>& axes,
                              OutOfRange out_of_range, const Shape& shape, At at) {
  // Axes that nothing reads are merged, so that they need not be told apart.
  Shape runs;
  std::vector<std::size_t> run_of(shape.size());
  bool after_unread = false;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const bool unread = std::ranges::count(axes, axis, &AxisSource::axis) == 0;
    if (!unread || !after_unread) runs.push_back(1);
    runs.back() *= shape[axis];
    run_of[axis] = runs.size() - 1;
    after_unread = unread;
  }
  const auto outer = coordinates(runs, at.place);

  const Shape& source = node.operands[0]->shape;
  std::vector<Affine> inner;
  ValueId guard = at.guard;
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    const AxisSource& from = axes[axis];
    Affine& index = inner.emplace_back(builder_.fixed(from.index < 0 ? from.start : 0));
    if (from.index >= 0) {
      const ValueId given = evaluate(*node.operands[from.index], at);
      index = checked(given, {source[axis], out_of_range}, at.guard, guard);
    } else if (from.axis >= 0) {
      index.add(outer[run_of[from.axis]], from.step);
    }
  }
  return {intern(place_at(source, std::move(inner))), guard};
}

Affine Lowering::checked(ValueId given, value::CheckedIndex check, ValueId live, ValueId& guard) {
  const Interval range = builder_[given].range;
  if (range.low < 0 || range.high >= check.length) {
    std::vector operands{given};
    if (live != no_value && check.out_of_range != OutOfRange::ignore) operands.push_back(live);
    given = builder_.add(check, int64, operands, Interval{-1, check.length - 1});
    const ValueId zero = builder_.constant(std::int64_t{0}, int64);
    guard = builder_.both(guard, builder_.apply(Op::less_equal, bool_, {zero, given}));
  } else if (const auto* position = builder_[given].as<value::Position>()) {
    return position->index;
  }
  Affine index = builder_.fixed(0);
  index.terms.push_back({given, 1});
  return index;
}

}  // namespace warpfuse
