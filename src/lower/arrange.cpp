#include <algorithm>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "lower/body.hpp"

namespace warpfuse {
namespace {

void drop_unused(Body& body) {
  std::vector<ValueId> wanted = body.all<value::Store, value::Advance>();
  for (const Window& window : body.windows) {
    if (window.fill != nullptr) wanted.push_back(window.fill_value);
    if (window.row != nullptr) wanted.push_back(window.row_offset.value);
  }
  const auto used = body.needed_for(wanted, [](ValueId) { return false; });
  for (ValueId id = 0; id < static_cast<ValueId>(body.values.size()); ++id) {
    if (!std::ranges::binary_search(used, id)) body.values[id] = {value::Constant{}, bool_};
  }
}

void share_peaks(Body& body) {
  const std::vector<ValueId> reductions = body.all<value::Reduced>();
  for (const ValueId sum : reductions) {
    if (body.values[sum].as<value::Reduced>()->reduction != Reduction::sum_exp) continue;
    for (const ValueId id : reductions) {
      auto& reduced = std::get<value::Reduced>(body.values[id].kind);
      const bool same_terms = body.values[id].operands == body.values[sum].operands;
      if (reduced.reduction == Reduction::max && same_terms) reduced.peak_of = sum;
    }
  }
}

AxisSet axes_of(const Affine& index) {
  AxisSet axes = 0;
  for (std::size_t axis = 0; axis < index.strides.size(); ++axis) {
    if (index.strides[axis] != 0) axes |= AxisSet{1} << axis;
  }
  return axes;
}

void tag_axes(Body& body) {
  AxisSet reduced = 0;
  for (int axis = 0; axis < body.rank(); ++axis)
    reduced |= AxisSet{body.axes[axis].reduced} << axis;
  for (Value& value : body.values) {
    value.axes = value.index() != nullptr ? axes_of(*value.index()) : 0;
    if (value.is<value::Accumulator, value::Tap, value::Interior>()) value.axes = body.all_axes();
    for (const ValueId operand : value.operands) value.axes |= body.values[operand].axes;
    if (value.is<value::Reduced>()) value.axes = body.all_axes() & ~reduced;
    if (value.is<value::State>()) value.axes |= reduced;
    const bool stores_last = value.is<value::Store>() && (axes_of(*value.index()) & reduced) == 0 &&
                             body.values[value.operands[0]].is<value::State>();
    if (stores_last) value.axes &= ~reduced;
  }
}

/// A map follows its stores, since scattered writes cost more than scattered reads. A reduction
/// follows its loads.
ValueId find_main(const Body& body) {
  const bool reduces = std::ranges::any_of(body.axes, &Body::Axis::reduced);
  return std::ranges::max(body.all<value::Load, value::Store>(), {}, [&](ValueId id) {
    const Value& value = body.values[id];
    return std::tuple(body.points(value.axes), body.points(axes_of(*value.index())),
                      value.is<value::Load>() == reduces, itemsize(value.access()->dtype));
  });
}

/// Larger for an axis that should lie further out. A load's computed index, such as a sliding
/// window's, is taken to go up by one along the axes that it depends on.
std::int64_t distance(const Body& body, int axis) {
  const Value& main = body.values[body.main];
  if (const std::int64_t stride = main.index()->strides[axis]; stride != 0) return std::abs(stride);
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (const auto [term, stride] : main.index()->terms) {
    const bool moves = main.is<value::Load>() && (body.values[term].axes & AxisSet{1} << axis) != 0;
    if (moves && stride != 0) least = std::min(least, std::abs(stride));
  }
  return least;
}

/// Puts the axes in the order of `key(axis)`.
template <class Key>
void sort_axes(Body& body, Key key, bool merge) {
  std::vector<int> order(body.axes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, key);

  std::vector<Affine*> indices;
  for (Value& value : body.values) {
    if (Affine* index = value.index()) indices.push_back(index);
  }
  std::vector<Body::Axis> axes;
  std::vector<int> sources;  // for each new axis, the old one whose strides it takes
  for (const int axis : order) {
    const Body::Axis next = body.axes[axis];
    const auto continues = [&](const Affine* index) {
      return index->strides[sources.back()] == index->strides[axis] * next.length;
    };
    if (!merge || axes.empty() || axes.back().reduced != next.reduced ||
        axes.back().side != next.side || !std::ranges::all_of(indices, continues)) {
      axes.push_back({1, next.reduced, next.side});
      sources.emplace_back();
    }
    axes.back().length *= next.length;
    sources.back() = axis;
  }
  body.axes = std::move(axes);
  for (Affine* index : indices) {
    Strides strides;
    for (const int source : sources) strides.push_back(index->strides[source]);
    index->strides = std::move(strides);
  }
}

void tag_passes(Body& body) {
  for (ValueId id = 0; id < static_cast<ValueId>(body.values.size()); ++id) {
    Value& value = body.values[id];
    for (const ValueId operand : value.operands) {
      value.pass = std::max(value.pass, body.values[operand].pass);
    }
    if (value.is<value::Reduced>()) {
      body.passes = std::max(body.passes, ++value.pass);
    } else if (value.is<value::Store>() && !body.per_row(id)) {
      body.passes = std::max(body.passes, value.pass + 1);
    }
  }
}

/// The reduced axes last, and otherwise as the main access lies in memory.
void sort_outward(Body& body) {
  const auto outward = [&](int axis) {
    return std::pair(body.axes[axis].reduced, -distance(body, axis));
  };
  sort_axes(body, outward, true);
}

void prune(Body& body) {
  drop_unused(body);
  share_peaks(body);
  tag_axes(body);
  body.main = find_main(body);
}

/// The inner axis is the last, unless the main access is denser along `rival`, or is as dense
/// along it and `rival` is longer.
void settle(Body& body, int rival) {
  body.kept_rank = static_cast<int>(std::ranges::count(body.axes, false, &Body::Axis::reduced));
  body.inner = body.rank() - 1;
  tag_axes(body);
  const auto key = [&](int axis) {
    return std::pair(distance(body, axis), -body.axes[axis].length);
  };
  if (rival >= 0 && key(rival) < key(body.inner)) body.inner = rival;
  tag_passes(body);
}

int last_row_axis(const Body& body) {
  const auto columns = std::ranges::count(body.axes, Body::Side::columns, &Body::Axis::side);
  return body.rank() - static_cast<int>(columns) - 1;
}

}  // namespace

void arrange(Body& body) {
  prune(body);
  sort_outward(body);
  const auto kept = static_cast<int>(std::ranges::count(body.axes, false, &Body::Axis::reduced));
  settle(body, body.column_sums.empty() ? kept - 1 : -1);
  // Packs follow the main access's vectors, and a store that misses them costs more than a load.
  const Affine& main = *body.values[body.main].index();
  for (const ValueId id : body.all<value::Store>()) {
    const Affine& index = *body.values[id].index();
    if (body.values[body.main].is<value::Load>() && body.column_sums.empty() && body.streams(id) &&
        index != main && index.terms.empty() && index.strides[body.inner] == 1) {
      body.main = id;
    }
  }
}

void arrange_rules(Body& body) { settle(body, -1); }

void arrange_stencil(Body& body) {
  prune(body);
  settle(body, -1);
}

void arrange_recurrence(Body& body) {
  prune(body);
  sort_outward(body);
  settle(body, -1);
  body.inner = body.kept_rank - 1;
}

bool arrange_epilogue(Body& body, std::optional<bool> swap, bool merge) {
  using enum Body::Side;
  prune(body);
  if (!swap) swap = distance(body, last_row_axis(body)) < distance(body, body.rank() - 1);
  for (Body::Axis& axis : body.axes) {
    if (*swap && axis.side != batch) axis.side = axis.side == rows ? columns : rows;
  }
  sort_axes(body, [&](int axis) { return body.axes[axis].side; }, merge);
  // Any aligned stride serves a single row, and lets its kernel be the one for several.
  for (const ValueId id : body.all<value::Store>()) {
    const int axis = last_row_axis(body);
    if (body.axes[axis].length == 1) body.values[id].index()->strides[axis] = vector_bytes;
  }
  settle(body, body.axes.back().reduced ? -1 : last_row_axis(body));
  return *swap;
}

}  // namespace warpfuse
