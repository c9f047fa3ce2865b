#include "lower/lower.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "graph/kernel.hpp"
#include "graph/narrow_float.hpp"
#include "graph/pads.hpp"
#include "lower/place.hpp"
#include "lower/taps.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// One attempt at a body with the given axes. It recurses, but no deeper than a group is large.
class Lowering {
 public:
  enum class Taps : std::uint8_t { none, of_any_array, of_given_windows };

  Lowering(const Group& group, const Surroundings& around, const std::vector<Body::Axis>& axes,
           Taps taps = Taps::none, std::vector<Window> windows = {},
           std::optional<std::ptrdiff_t> pair_digit = {})
      : group_(group), around_(around), taps_(taps), builder_(axes) {
    body().windows = std::move(windows);
    Place every, row, within_row;
    for (std::size_t axis = 0; axis < axes.size(); ++axis) {
      if (axes[axis].length == 1) continue;
      Digit digit{axes[axis].length, builder_.fixed(0)};
      digit.index.strides[axis] = 1;
      every.push_back(digit);
      (axes[axis].reduced ? within_row : row).push_back(digit);
    }
    each_row_ = intern(row);
    within_row_ = intern(within_row);
    for (int half = 0; half < (pair_digit ? 2 : 1); ++half) {
      Place point = every;
      if (pair_digit) point.insert(point.begin() + *pair_digit, {2, builder_.fixed(half)});
      every_point_ = intern(point);
      for (const Node* node : group.writes) write(*node);
    }
    for (Window& window : body().windows) {
      if (window.fill == nullptr) continue;
      window.fill_value = evaluate(*window.fill, {intern({})});
      if (is_narrow_float(window.dtype))
        window.fill_value = builder_.round(window.fill_value, window.dtype);
    }
  }

  /// If set, the body is unfinished.
  const std::optional<AxisSplit>& split() const { return split_; }
  Body& body() { return builder_.body(); }

 private:
  /// Where a node is wanted, and the condition under which that place exists.
  struct At {
    const Place* place = nullptr;
    ValueId guard = no_value;
    auto operator<=>(const At&) const = default;
  };

  bool is_stencil() const { return taps_ != Taps::none; }
  const Place* intern(Place place) { return &*places_.insert(std::move(place)).first; }

  std::vector<Affine> coordinates(const Shape& shape, const Place* place) {
    std::optional<AxisSplit> ignored;
    return coordinates_in(shape, *place, builder_, axes_are_fixed_ ? ignored : split_);
  }
  ValueId flat_position(std::int64_t size, const Place* place) {
    return builder_.position(coordinates({size}, place)[0]);
  }

  Access access(const Node& node, At at) {
    const Buffer& buffer = around_.buffer(&node);
    Affine index = builder_.fixed(buffer.layout.offset);
    const auto runs = coordinates(buffer.layout.lengths, at.place);
    for (std::size_t i = 0; i < runs.size(); ++i) index.add(runs[i], buffer.layout.strides[i]);
    return {buffer.address, buffer.dtype, buffer.alignment, node.size(), index, at.guard};
  }

  ValueId read(const Node& node, At at) {
    const auto found = is_stencil() ? tap(node, coordinates(node.shape, at.place)) : std::nullopt;
    if (found) return *found;
    Access from = access(node, at);
    if (from.guard != no_value && is_safe_unguarded(node, from)) from.guard = no_value;
    return builder_.load(from);
  }

  /// Whether it is in range everywhere, and would be the same along an axis but for its guard, as a
  /// row's mean is in one piece of a `concat`.
  bool is_safe_unguarded(const Node& node, const Access& from) {
    const Layout& layout = around_.buffer(&node).layout;
    const auto is_shared = [&](std::size_t axis) {
      return from.index.strides[axis] == 0 && body().axes[axis].length > 1;
    };
    const Interval range = builder_.range(from.index);
    const bool is_dense =
        layout.offset == 0 && layout.span() == node.size() &&
        std::ranges::all_of(layout.strides, [](std::int64_t stride) { return stride > 0; });
    return !axes_are_fixed_ && is_dense && from.index.terms.empty() && range.low >= 0 &&
           range.high < node.size() &&
           std::ranges::any_of(std::views::iota(std::size_t{0}, body().axes.size()), is_shared);
  }

  std::optional<ValueId> tap(const Node& node, const std::vector<Affine>& within,
                             const Node* pad = nullptr) {
    const Node* source = view_source(&node);
    if (!is_stencil() || !group_.reads.contains(source)) return {};
    const auto buffer = view_buffer(&node, around_.buffer(source));
    return buffer
               ? tap_for({*buffer, node.shape, within, pad}, builder_, taps_ == Taps::of_any_array)
               : std::nullopt;
  }

  /// Whether `index` is less than `edge`, or else whether it is not.
  ValueId is_before(Affine index, std::int64_t edge, bool before = true) {
    index.offset -= edge;
    const ValueId distance = builder_.position(index);
    const ValueId zero = builder_.constant(std::int64_t{0}, int64);
    return before ? builder_.apply(Op::less, bool_, {distance, zero})
                  : builder_.apply(Op::less_equal, bool_, {zero, distance});
  }

  void write(const Node& node) {
    if (node.is<kind::Result>()) return;
    if (has_port_for(node, Port::Use::spliced)) return splice(node);
    if (node.is<kind::Scatter>()) return scatter(node);
    if (has_port_for(node, Port::Use::summed)) return sum_columns(node);
    const At at{node.size() == larger_size(group_.space) ? every_point_ : each_row_};
    const ValueId result = evaluate(node, at);
    const Access to = access(node, at);
    const Access* from = builder_[result].access();
    const bool in_place = from != nullptr && around_.same_memory(from->array, to.array) &&
                          from->index == to.index && from->guard == no_value;
    if (!in_place) builder_.store(to, result);
  }

  void splice(const Node& kernel) {
    for (const std::size_t i : ports_for(kernel, Port::Use::spliced))
      body().results.push_back(evaluate(*kernel.operands[i], {every_point_}));
  }

  void sum_columns(const Node& node) {
    const ValueId term = evaluate(*node.operands[0], {every_point_});
    const Affine column = coordinates({node.shape[1]}, within_row_)[0];
    builder_.store({around_.buffer(&node).address, float32, vector_bytes, node.size(), column},
                   term);
    body().column_sums.push_back(static_cast<ValueId>(body().values.size()) - 1);
  }

  void scatter(const Node& node) {
    const auto& how = *node.as<kind::Scatter>();
    const At at{every_point_};
    ValueId update = evaluate(*node.operands[1], at);
    At to = follow(node, how.axes, how.out_of_range, node.operands[1]->shape, at);
    if (how.masked) to.guard = builder_.both(to.guard, evaluate(*node.operands.back(), at));
    const Access target = access(node, to);
    if (how.unique && how.update == Update::add) {
      const Op op = node.dtype == bool_ ? Op::bitwise_or : Op::add;
      update = builder_.apply(op, compute_type(node.dtype), {builder_.load(target), update});
      builder_.store(target, update);
    } else {
      builder_.store(target, update, how.update);
    }
  }

  ValueId evaluate(const Node& node, At at) {
    if (split_) return builder_.constant(std::int64_t{0}, bool_);
    if (const auto found = values_.find({&node, at}); found != values_.end()) return found->second;
    ValueId id =
        group_.reads.contains(&node)
            ? read(node, at)
            : std::visit([&](const auto& kind) { return compute(node, kind, at); }, node.kind);
    if (around_.rounded.contains(&node) && !node.is<kind::Constant, kind::View, kind::Reshape>()) {
      id = builder_.round(id, node.dtype);
    }
    return values_[{&node, at}] = id;
  }

  /// Inputs and scatters are always read from memory.
  template <class Stored>
  ValueId compute(const Node& node, const Stored&, At) {
    fail("internal error: {} has no place in memory", name(node));
  }

  /// Grouping has made sure that its result is wanted only at the point itself.
  ValueId compute(const Node& node, const kind::Kernel&, At) {
    return builder_.add(value::Accumulator{&node == group_.kernels[0] ? 0 : 1},
                        compute_type(node.dtype));
  }

  /// What the skeleton passes to a spliced function, such as attention's scores.
  ValueId compute(const Node&, const kind::Parameter&, At) {
    return builder_.add(value::Accumulator{}, float32);
  }

  ValueId compute(const Node&, const kind::Scalar& scalar, At) {
    return builder_.add(value::Scalar{around_.slots.scalar(scalar.index)}, float64);
  }

  ValueId compute(const Node& node, const kind::Constant& constant, At) {
    return number(node, constant, &node);
  }
  ValueId number(const Node& node, const kind::Constant& constant, const void* origin) {
    Number value = constant.value;
    if (around_.rounded.contains(&node)) {
      value = round_narrow(node.dtype, static_cast<float>(std::get<double>(value)));
    }
    return builder_.constant(value, compute_type(node.dtype), origin);
  }

  ValueId compute(const Node& node, const kind::Iota&, At at) {
    return flat_position(node.size(), at.place);
  }

  ValueId compute(const Node&, const kind::Draw& draw, At) {
    return builder_.add(value::Draw{draw.count}, int64);
  }

  ValueId compute(const Node& node, const kind::Map& map, At at) {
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

  ValueId compute(const Node& node, const kind::Materialize&, At at) {
    return evaluate(*node.operands[0], at);
  }

  ValueId compute(const Node& node, const kind::Reshape&, At at) {
    return evaluate(*node.operands[0], at);
  }

  ValueId compute(const Node& node, const kind::View& view, At at) {
    return evaluate(*node.operands[0], follow(node, view.axes, {}, node.shape, at));
  }

  ValueId compute(const Node& node, const kind::Gather& gather, At at) {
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
  ValueId compute(const Node& node, const kind::Concat& concat, At at) {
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

  ValueId compute(const Node& node, const kind::Pad& pad, At at) {
    const Node& source = *node.operands[0];
    std::vector<Affine> within = coordinates(node.shape, at.place);
    for (std::size_t axis = 0; axis < within.size(); ++axis)
      within[axis].offset -= pad.before[axis];
    if (const auto found = tap(source, within, &node)) return *found;

    const bool is_fixed =
        is_stencil() && node.operands.size() > 1 && std::ranges::none_of(pad.edges, repeats_array);
    const auto interior = is_fixed ? interior_test(source.shape, within, builder_) : std::nullopt;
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
        const ValueId either =
            builder_.apply(Op::where, int64,
                           {stays, builder_.position(within[axis]), builder_.position(repeated)});
        (within[axis] = builder_.fixed(0)).terms.push_back({either, 1});
      }
    }
    const ValueId found =
        evaluate(source, {intern(place_at(source.shape, within)), builder_.both(at.guard, inside)});
    if (inside == no_value) return found;
    return builder_.apply(Op::where, compute_type(node.dtype),
                          {inside, found, evaluate(*node.operands[1], at)});
  }

  /// Grouping has made sure that a reduction is wanted only at the point's own row.
  ValueId compute(const Node& node, const kind::Reduce& reduce, At) {
    const ValueId term = evaluate(*node.operands[0], {every_point_});
    const bool fast = reduce.reduction == Reduction::sum_exp && node.dtype != float64 &&
                      around_.approximate.contains(&node);
    const value::Reduced reduced{reduce.reduction, fast};
    if (reduce.reduction != Reduction::argmax && reduce.reduction != Reduction::argmin) {
      return builder_.add(reduced, compute_type(node.dtype), {term});
    }
    const std::int64_t length = node.operands[0]->size() / node.size();
    return builder_.add(reduced, int64, {term, flat_position(length, within_row_)},
                        Interval{0, length - 1});
  }

  /// From a place in `shape` to the place in operand 0 that `axes` names.
  At follow(const Node& node, const std::vector<AxisSource>& axes, OutOfRange out_of_range,
            const Shape& shape, At at) {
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

  /// An index from data as a coordinate. Narrows `guard` to where it is in range.
  Affine checked(ValueId given, value::CheckedIndex check, ValueId live, ValueId& guard) {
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

  const Group& group_;
  const Surroundings& around_;
  Taps taps_;
  bool axes_are_fixed_ = is_stencil() || has_port_for(*group_.writes[0], Port::Use::spliced);
  Builder builder_;
  std::optional<AxisSplit> split_;
  std::set<Place> places_;
  std::map<std::pair<const Node*, At>, ValueId> values_;
  const Place* every_point_ = nullptr;
  const Place* each_row_;
  const Place* within_row_;
};

}  // namespace

std::optional<Body> lower(const Group& group, const Surroundings& surroundings,
                          std::vector<Body::Axis> axes) {
  if (axes.empty()) {
    for (const AxisRun& run : group.space) axes.push_back({run.length, run.repeats});
    if (axes.empty()) axes.emplace_back();
  }
  // Start from the fewest axes, and split one whenever a view needs it.
  while (true) {
    Lowering lowering(group, surroundings, axes);
    if (const auto& split = lowering.split()) {
      Body::Axis inner = axes[split->axis];
      inner.length = split->inner_length;
      axes[split->axis].length /= inner.length;
      axes.insert(axes.begin() + split->axis + 1, inner);
      continue;
    }
    Body& body = lowering.body();
    if (body.all<value::Store>().empty() && body.results.empty()) return std::nullopt;
    return std::move(body);
  }
}

std::optional<Body> lower_pairs(const Group& group, const Surroundings& surroundings) {
  const auto whole = lower(group, surroundings);
  if (!whole) return {};
  const Strides& strides = whole->values[whole->all<value::Store>()[0]].index()->strides;
  const auto axis = std::ranges::find(strides, 1) - strides.begin();
  std::vector<Body::Axis> axes = whole->axes;
  if (axis == whole->rank() || whole->rank() == 1 || axes[axis].length != 2) return {};
  axes.erase(axes.begin() + axis);
  Lowering lowering(group, surroundings, axes, Lowering::Taps::none, {}, axis);
  return lowering.split() ? std::nullopt : std::optional(std::move(lowering.body()));
}

std::optional<Body> lower_stencil(const Group& group, const Surroundings& surroundings) {
  if (group.writes[0]->is<kind::Scatter>()) return {};
  std::vector<Body::Axis> axes;
  for (const std::int64_t length : group.writes[0]->shape) {
    if (length > 1) axes.push_back({length});
  }
  if (axes.empty()) return {};
  const auto windows =
      reused_windows(Lowering(group, surroundings, axes, Lowering::Taps::of_any_array).body());
  if (windows.empty()) return {};
  return std::move(
      Lowering(group, surroundings, axes, Lowering::Taps::of_given_windows, windows).body());
}

}  // namespace warpfuse
