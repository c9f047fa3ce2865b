#include "lower/taps.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "graph/pads.hpp"

namespace warpfuse {
namespace {

/// The window that the read needs, and its offsets. Each of the array's axes must either follow the
/// next of the body's, or stay at one place.
std::optional<std::pair<Window, Strides>> near_the_point(const NearRead& read, Builder& builder) {
  const auto strides = read.buffer.layout.strides_for(read.shape);
  const int bytes = itemsize(read.buffer.dtype), rank = builder.body().rank();
  if (!strides || read.buffer.alignment < bytes) return {};
  Window window{read.buffer.address, read.buffer.start(), read.buffer.dtype};
  window.row = read.row;
  Strides offsets;
  for (std::size_t axis = 0; axis < read.shape.size(); ++axis) {
    const Affine& at = read.coordinates[axis];
    const Interval range = builder.range(at);
    const bool stays_inside = range.low >= 0 && range.high < read.shape[axis];
    Affine expected = builder.fixed(at.offset);
    if (at == expected && stays_inside) {
      window.start.offset += at.offset * (*strides)[axis] * bytes;
      continue;
    }
    if (std::ssize(offsets) == rank) return {};
    expected.strides[offsets.size()] = 1;
    if (at != expected || std::abs(at.offset) > max_reach || (*strides)[axis] < 0) return {};
    offsets.push_back(at.offset);
    window.lengths.push_back(read.shape[axis]);
    window.strides.push_back((*strides)[axis]);
    // With no pad, what lies outside is under a guard, and goes unused.
    const Edge edge =
        stays_inside || read.pad == nullptr ? Edge::none : read.pad->as<kind::Pad>()->edges[axis];
    window.edges.push_back(edge);
    if (edge != Edge::surround) continue;
    window.fill = uniform_source(read.pad->operands[1]).get();
    if (window.fill == nullptr) return {};
  }
  if (std::ssize(offsets) < rank || window.strides.back() != 1) return {};
  std::int64_t spacing = std::gcd(window.start.offset, std::int64_t{read.buffer.alignment});
  for (int axis = 0; axis + 1 < rank; ++axis)
    spacing = std::gcd(spacing, window.strides[axis] * bytes);
  window.alignment = static_cast<int>(std::gcd(spacing, vector_bytes));
  return std::pair(window, offsets);
}

/// Gives `known` the edges of `wanted` too, if they are of one array and agree.
bool merge_windows(Window& known, const Window& wanted) {
  if (known.start != wanted.start || known.dtype != wanted.dtype || known.row != wanted.row ||
      known.lengths != wanted.lengths || known.strides != wanted.strides ||
      (known.fill != nullptr && wanted.fill != nullptr && !same_fill(*known.fill, *wanted.fill))) {
    return false;
  }
  const auto agree = [](Edge a, Edge b) { return a == b || a == Edge::none || b == Edge::none; };
  if (!std::ranges::equal(known.edges, wanted.edges, agree)) return false;
  std::ranges::transform(known.edges, wanted.edges, known.edges.begin(),
                         [](Edge a, Edge b) { return a == Edge::none ? b : a; });
  if (wanted.fill != nullptr) known.fill = wanted.fill;
  return true;
}

}  // namespace

std::optional<PickedRow> PickedRow::of(const Node& gather, const Buffer& source) {
  const auto& [axes, out_of_range] = *gather.as<kind::Gather>();
  const Shape& shape = gather.operands[0]->shape;
  const auto inner = source.layout.strides_for(shape);
  if (gather.operands.size() != 2 || out_of_range != OutOfRange::raise || !inner ||
      !is_float(gather.dtype) || std::ranges::count(axes, 1, &AxisSource::index) != 1) {
    return {};
  }
  PickedRow row{source, uniform_source(gather.operands[1])};
  Strides strides(gather.shape.size());
  std::int64_t offset = source.layout.offset;
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    const AxisSource& from = axes[axis];
    if (from.index >= 0) std::tie(row.count, row.stride) = std::pair(shape[axis], (*inner)[axis]);
    if (from.index < 0) offset += from.start * (*inner)[axis];
    if (from.index < 0 && from.axis >= 0) strides[from.axis] += from.step * (*inner)[axis];
  }
  row.first.layout = Layout::of(gather.shape, strides, offset);
  row.first.alignment =
      static_cast<int>(std::gcd(source.alignment, row.stride * itemsize(source.dtype)));
  return row.number ? std::optional(row) : std::nullopt;
}

std::optional<ValueId> tap_for(const NearRead& read, Builder& builder, bool may_open) {
  const auto found = near_the_point(read, builder);
  if (!found) return {};
  const auto& [wanted, offsets] = *found;
  std::vector<Window>& windows = builder.body().windows;
  int number = 0;
  while (number < std::ssize(windows) && !merge_windows(windows[number], wanted)) ++number;
  if (number == std::ssize(windows)) {
    if (!may_open) return {};
    windows.push_back(wanted);
  }
  return builder.add(value::Tap{number, offsets}, compute_type(wanted.dtype));
}

std::optional<ValueId> interior_test(const Shape& shape, const std::vector<Affine>& coordinates,
                                     Builder& builder) {
  Body& body = builder.body();
  if (std::ssize(shape) != body.rank()) return {};
  decltype(body.interior) box;
  for (const Affine& at : coordinates) {
    Affine expected = builder.fixed(at.offset);
    expected.strides[box.size()] = 1;
    if (at != expected || std::abs(at.offset) > max_reach) return {};
    box.emplace_back(-at.offset, shape[box.size()] - 1 - at.offset);
  }
  if (body.interior.empty()) body.interior = box;
  return body.interior == box ? std::optional(builder.add(value::Interior{}, bool_)) : std::nullopt;
}

std::vector<Window> reused_windows(const Body& body) {
  std::vector<int> taps(body.windows.size());
  for (const ValueId id : body.all<value::Tap>()) ++taps[body.values[id].as<value::Tap>()->window];
  std::vector<Window> reused;
  for (std::size_t i = 0; i < taps.size(); ++i) {
    if (taps[i] > 1 && (reused.empty() || reused[0].dtype == body.windows[i].dtype)) {
      reused.push_back(body.windows[i]);
    }
  }
  return reused;
}

}  // namespace warpfuse
