// Rectangular parts of arrays.
#pragma once

#include <algorithm>
#include <compare>
#include <vector>

#include "warpfuse/types.hpp"

namespace warpfuse::chunks {

struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t length() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range within(const Range& other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  auto operator<=>(const Range&) const = default;
};

/// A range for each axis.
using Box = std::vector<Range>;

inline Box whole(const Shape& shape) {
  Box box;
  for (const std::int64_t length : shape) box.push_back({0, length});
  return box;
}

/// All of every axis but one.
inline Box slab(const Shape& shape, std::size_t axis, Range range) {
  Box box = whole(shape);
  box[axis] = range;
  return box;
}

inline Shape shape_of(const Box& box) {
  Shape shape;
  for (const Range& range : box) shape.push_back(range.length());
  return shape;
}

inline std::int64_t volume(const Box& box) { return element_count(shape_of(box)); }

/// The smallest box that holds both.
inline Box hull(Box a, const Box& b) {
  for (std::size_t axis = 0; axis < a.size(); ++axis) {
    a[axis] = {std::min(a[axis].begin, b[axis].begin), std::max(a[axis].end, b[axis].end)};
  }
  return a;
}

inline bool contains(const Box& outer, const Box& inner) { return hull(outer, inner) == outer; }

}  // namespace warpfuse::chunks
