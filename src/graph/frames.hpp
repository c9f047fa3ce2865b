// Follows an array's axes through reshapes, permutations and broadcasts.
//
// Say that a product has 6 × 8 rows. Reshaped to [6, 8] and transposed, its first axis is the low
// digit of the row's number, with stride 1 and length 8, and its second is the high digit.
#pragma once

#include <optional>
#include <vector>

#include "graph/node.hpp"

namespace warpfuse {

/// `position / stride % length`, for a position along one of the axes that are followed.
struct AxisDigit {
  static constexpr int repeats = -1;  // in place of such an axis

  int of = repeats;
  std::int64_t stride = 1;
  std::int64_t length = 1;

  std::int64_t end() const { return stride * length; }
  bool operator==(const AxisDigit&) const = default;
};

/// The highest first. Neighbours are merged where they can be, and none has length 1.
using Digits = std::vector<AxisDigit>;
/// The digits of each of an array's axes.
using Frame = std::vector<Digits>;

/// In which each axis stands for itself.
Frame own_frame(const Shape& shape);
Digits merged(const Digits& digits);
/// Those of one axis after another.
Digits listed(const Frame& frame);
/// All the axes as one.
Digits flattened(const Frame& frame);
Shape shape_of(const Frame& frame);
bool has_digit_of(const Frame& frame, int axis);

/// Of a View or Reshape, from its operand's. None if it leaves out elements, or mixes digits.
std::optional<Frame> frame_after(const Node& node, const Frame& frame);

/// An array, and what its axes stand for.
struct Framed {
  NodePtr node;
  Frame frame;
};

/// The same values before they were reshaped, permuted or broadcast.
Framed unarranged(Framed array);
/// The array with these axes, or null if they lack a digit of its own. Along the others, it
/// repeats.
NodePtr arranged(const Framed& array, const Frame& frame);

/// `digits`, split wherever one of `others` starts or ends. None if some lengths do not divide.
std::optional<Digits> split_like(const Digits& digits, const Digits& others);

}  // namespace warpfuse
