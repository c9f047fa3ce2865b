#include "lower/lower.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "graph/kernel.hpp"
#include "graph/pads.hpp"
#include "lower/lowering.hpp"
#include "lower/taps.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// One attempt at a body with the given axes. It recurses, but no deeper than a group is large.
class GroupLowering final : public Lowering {
 public:
  enum class Taps : std::uint8_t { none, of_any_array, of_given_windows };

  GroupLowering(const Group& group, const Surroundings& around, const std::vector<Body::Axis>& axes,
                Taps taps = Taps::none, std::vector<Window> windows = {},
                std::optional<std::ptrdiff_t> pair_digit = {}, bool keeps_axes = false)
      : Lowering(
            around, axes,
            keeps_axes || taps != Taps::none || has_port_for(*group.writes[0], Port::Use::spliced)),
        group_(group),
        taps_(taps) {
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
      if (window.row != nullptr) window.row_offset = row_offsets_.at(window.row);
      if (window.fill == nullptr) continue;
      window.fill_value = evaluate(*window.fill, {intern({})});
      if (is_narrow_float(window.dtype))
        window.fill_value = builder_.round(window.fill_value, window.dtype);
    }
  }

 private:
  bool is_stencil() const { return taps_ != Taps::none; }
  Access access(const Node& node, At at) {
    return element_of(around_.buffer(&node), node.size(), at);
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
    if (!is_stencil()) return {};
    if (!group_.reads.contains(source)) return tap_in_row(node, within, pad);
    const auto buffer = view_buffer(&node, around_.buffer(source));
    return buffer
               ? tap_for({*buffer, node.shape, within, pad}, builder_, taps_ == Taps::of_any_array)
               : std::nullopt;
  }

  /// The same in a picked row. One that is out of range is all NaNs, as in any Gather.
  std::optional<ValueId> tap_in_row(const Node& node, const std::vector<Affine>& within,
                                    const Node* pad) {
    const Node* gather = view_source(&node);
    if (!gather->is<kind::Gather>() || group_.reads.contains(gather->operands[1].get())) return {};
    const Node* rows = gather->operands[0].get();
    if (!group_.reads.contains(view_source(rows))) return {};
    const auto source = view_buffer(rows, around_.buffer(view_source(rows)));
    const auto row = source ? PickedRow::of(*gather, *source) : std::nullopt;
    const auto buffer = row ? view_buffer(&node, row->first) : std::nullopt;
    if (!buffer || buffer->dtype != gather->dtype) return {};
    const auto found =
        tap_for({*buffer, node.shape, within, pad, gather}, builder_, taps_ == Taps::of_any_array);
    if (!found) return {};
    ValueId exists = no_value;
    const ValueId number = builder_.position(
        checked(evaluate(*row->number, {intern({})}), {row->count}, no_value, exists));
    const ValueId zero = builder_.constant(std::int64_t{0}, int64);
    row_offsets_[gather] = {builder_.apply(Op::maximum, int64, {number, zero}), row->stride};
    if (exists == no_value) return found;
    const DType dtype = builder_[*found].dtype;
    return builder_.apply(Op::where, dtype, {exists, *found, builder_.constant(NAN, dtype)});
  }

  void write(const Node& node) {
    if (node.is<kind::Result>()) return;
    if (has_port_for(node, Port::Use::spliced)) return splice(node);
    if (node.is<kind::Scatter>()) return scatter(node);
    if (has_port_for(node, Port::Use::summed)) return sum_columns(node);
    const At at{node.size() == larger_size(group_.space) ? every_point_ : each_row_};
    const ValueId result = evaluate(node, at);
    Access to = access(node, at);
    if (const auto& row = around_.buffer(&node).row) to.index.terms.push_back(row_term(*row));
    const Access* from = builder_[result].access();
    const bool in_place = from != nullptr && around_.same_memory(from->array, to.array) &&
                          from->index == to.index && from->guard == no_value;
    if (!in_place) builder_.store(to, result);
  }

  /// It is clipped, since a profile runs the step alone, on whatever the counter's room holds.
  Affine::Term row_term(const RecordRow& row) {
    ValueId number =
        builder_.load({{Slots::input(row.input)}, int64, vector_bytes, 1, builder_.fixed(0)});
    for (const auto& [op, end] :
         {std::pair(Op::maximum, std::int64_t{0}), {Op::minimum, row.count - 1}})
      number = builder_.apply(op, int64, {number, builder_.constant(end, int64, &row)});
    return {builder_.add(value::Apply{Op::convert}, int64, {number}, Interval{0, row.count - 1}),
            row.stride};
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

  std::optional<ValueId> supplied(const Node& node, At at) override {
    if (group_.reads.contains(&node)) return read(node, at);
    if (node.is<kind::Gather>() && is_stencil())
      return tap_in_row(node, coordinates(node.shape, at.place), nullptr);
    if (node.is<kind::Pad>() && is_stencil()) return tapped_pad(node, *node.as<kind::Pad>(), at);
    if (const auto* reduce = node.as<kind::Reduce>()) return reduced(node, *reduce);
    // What the skeleton passes to a spliced function, such as attention's scores.
    if (node.is<kind::Parameter>()) return builder_.add(value::Accumulator{}, float32);
    if (!node.is<kind::Kernel>()) return {};
    // Grouping has made sure that its result is wanted only at the point itself.
    return builder_.add(value::Accumulator{&node == group_.kernels[0] ? 0 : 1},
                        compute_type(node.dtype));
  }

  /// A stencil's windows hold the edges too.
  ValueId tapped_pad(const Node& node, const kind::Pad& pad, At at) {
    const Node& source = *node.operands[0];
    const std::vector<Affine> within = unpadded(node, at);
    if (const auto found = tap(source, within, &node)) return *found;
    const bool is_fixed =
        node.operands.size() > 1 && std::ranges::none_of(pad.edges, repeats_array);
    return padded(node, at,
                  is_fixed ? interior_test(source.shape, within, builder_) : std::nullopt);
  }

  /// Grouping has made sure that a reduction is wanted only at the point's own row.
  ValueId reduced(const Node& node, const kind::Reduce& reduce) {
    const ValueId term = evaluate(*node.operands[0], {every_point_});
    const bool fast = reduce.reduction == Reduction::sum_exp && node.dtype != float64 &&
                      around_.approximate.contains(&node);
    const value::Reduced total{reduce.reduction, fast};
    if (reduce.reduction != Reduction::argmax && reduce.reduction != Reduction::argmin) {
      return builder_.add(total, compute_type(node.dtype), {term});
    }
    const std::int64_t length = node.operands[0]->size() / node.size();
    return builder_.add(total, int64, {term, flat_position(length, within_row_)},
                        Interval{0, length - 1});
  }

  const Group& group_;
  Taps taps_;
  std::map<const Node*, Affine::Term> row_offsets_;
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
    GroupLowering lowering(group, surroundings, axes);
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

Body lower_on_axes(const Group& group, const Surroundings& surroundings,
                   const std::vector<Body::Axis>& axes) {
  return std::move(
      GroupLowering(group, surroundings, axes, GroupLowering::Taps::none, {}, {}, true).body());
}

std::optional<Body> lower_pairs(const Group& group, const Surroundings& surroundings) {
  const auto whole = lower(group, surroundings);
  if (!whole) return {};
  const Strides& strides = whole->values[whole->all<value::Store>()[0]].index()->strides;
  const auto axis = std::ranges::find(strides, 1) - strides.begin();
  std::vector<Body::Axis> axes = whole->axes;
  if (axis == whole->rank() || whole->rank() == 1 || axes[axis].length != 2) return {};
  axes.erase(axes.begin() + axis);
  GroupLowering lowering(group, surroundings, axes, GroupLowering::Taps::none, {}, axis);
  return lowering.split() ? std::nullopt : std::optional(std::move(lowering.body()));
}

std::optional<Body> lower_stencil(const Group& group, const Surroundings& surroundings) {
  if (group.writes[0]->is<kind::Scatter>()) return {};
  std::vector<Body::Axis> axes;
  for (const std::int64_t length : group.writes[0]->shape) {
    if (length > 1) axes.push_back({length});
  }
  if (axes.empty()) return {};
  const auto windows = reused_windows(
      GroupLowering(group, surroundings, axes, GroupLowering::Taps::of_any_array).body());
  if (windows.empty()) return {};
  return std::move(
      GroupLowering(group, surroundings, axes, GroupLowering::Taps::of_given_windows, windows)
          .body());
}

}  // namespace warpfuse
