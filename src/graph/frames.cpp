#include "graph/frames.hpp"

#include <algorithm>
#include <set>

#include "graph/views.hpp"

namespace warpfuse {
namespace {

Shape lengths_of(const Digits& digits) {
  Shape lengths;
  for (const AxisDigit& digit : digits) lengths.push_back(digit.length);
  return lengths;
}

std::optional<Frame> reshaped(const Frame& frame, const Shape& shape) {
  Digits left = flattened(frame);
  Frame result(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    for (std::int64_t wanted = shape[axis]; wanted > 1;) {
      AxisDigit& low = left.back();
      const std::int64_t taken = std::min(wanted, low.length);
      if (std::max(wanted, low.length) % taken != 0) return std::nullopt;
      result[axis].insert(result[axis].begin(), {low.of, low.stride, taken});
      wanted /= taken;
      low = {low.of, low.stride * taken, low.length / taken};
      if (low.length == 1) left.pop_back();
    }
    result[axis] = merged(result[axis]);
  }
  return result;
}

}  // namespace

Frame own_frame(const Shape& shape) {
  Frame frame;
  for (const std::int64_t length : shape)
    frame.push_back(merged({{static_cast<int>(frame.size()), 1, length}}));
  return frame;
}

Digits merged(const Digits& digits) {
  Digits result;
  for (AxisDigit digit : digits) {
    if (digit.length == 1) continue;
    if (digit.of == AxisDigit::repeats) digit.stride = 1;
    if (!result.empty() && result.back().of == digit.of &&
        (digit.of == AxisDigit::repeats || result.back().stride == digit.end())) {
      digit.length *= result.back().length;
      result.pop_back();
    }
    result.push_back(digit);
  }
  return result;
}

Digits listed(const Frame& frame) {
  Digits all;
  for (const Digits& axis : frame) all.insert(all.end(), axis.begin(), axis.end());
  return all;
}

Digits flattened(const Frame& frame) { return merged(listed(frame)); }

Shape shape_of(const Frame& frame) {
  Shape shape;
  for (const Digits& axis : frame) shape.push_back(element_count(lengths_of(axis)));
  return shape;
}

bool has_digit_of(const Frame& frame, int axis) {
  return std::ranges::count(listed(frame), axis, &AxisDigit::of) > 0;
}

std::optional<Frame> frame_after(const Node& node, const Frame& frame) {
  if (node.is<kind::Reshape>()) return reshaped(frame, node.shape);
  if (!keeps_axes(node)) return std::nullopt;
  Frame result;
  for (const std::int64_t length : node.shape) result.push_back(merged({{.length = length}}));
  for (std::size_t axis = 0; const AxisSource& from : node.as<kind::View>()->axes) {
    if (from.axis >= 0) result[from.axis] = frame[axis];
    ++axis;
  }
  return result;
}

Framed unarranged(Framed array) {
  auto& [node, frame] = array;
  if (node->is<kind::Constant>()) return {make_node(node->kind, node->dtype, {})};
  if (node->is<kind::Reshape>()) {
    const auto before = reshaped(frame, node->operands[0]->shape);
    return before ? unarranged({node->operands[0], *before}) : array;
  }
  if (!node->is<kind::View>()) return array;
  const AxisMap axes = node->as<kind::View>()->axes;
  if (keeps_axes(*node)) {
    Frame before;
    for (const AxisSource& from : axes)
      before.push_back(from.axis < 0 ? Digits{} : frame[from.axis]);
    return unarranged({node->operands[0], before});
  }
  for (int axis = 0; axis < std::ssize(frame); ++axis) {  // a slice may be broadcast too
    if (std::ranges::count(axes, axis, &AxisSource::axis) == 0) frame[axis] = {};
  }
  return {view(node->operands[0], shape_of(frame), axes), frame};
}

std::optional<Digits> split_like(const Digits& digits, const Digits& others) {
  Digits parts;
  for (const AxisDigit& digit : digits) {
    std::set<std::int64_t, std::greater<>> cuts{digit.stride};
    for (const AxisDigit& other : others) {
      for (const std::int64_t cut : {other.stride, other.end()}) {
        if (other.of == digit.of && cut > digit.stride && cut < digit.end()) cuts.insert(cut);
      }
    }
    for (std::int64_t end = digit.end(); const std::int64_t cut : cuts) {
      if (end % cut != 0) return std::nullopt;
      parts.push_back({digit.of, cut, std::exchange(end, cut) / cut});
    }
  }
  return parts;
}

NodePtr arranged(const Framed& array, const Frame& frame) {
  const auto from = split_like(listed(array.frame), listed(frame));
  const auto to = split_like(listed(frame), listed(array.frame));
  if (!from || !to || std::ssize(*to) > max_rank) return nullptr;
  AxisMap axes;
  for (const AxisDigit& digit : *from) {
    const auto place = std::ranges::find(*to, digit);
    if (place == to->end()) return nullptr;
    axes.push_back({.step = 1, .axis = static_cast<int>(place - to->begin())});
  }
  return reshape(view(reshape(array.node, lengths_of(*from)), lengths_of(*to), axes),
                 shape_of(frame));
}

}  // namespace warpfuse
