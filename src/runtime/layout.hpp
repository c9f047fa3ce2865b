// Which bytes an array covers.
#pragma once

#include <cstdint>

#include "warpfuse/tensor.hpp"

namespace warpfuse {

/// Whether the elements lie in row-major order with no gaps. True where there are none.
bool is_row_major(const ArrayView& array);

/// Row-major ones where the array gives none, and along axes of length 1, where any may be given.
Strides strides_of(const ArrayView& array);

/// From an array's first byte to just past its last, relative to the element at coordinate zero.
struct Extent {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  bool empty() const { return begin == end; }
};
/// Throws if the strides do not suit the shape, or reach past any address.
Extent extent(const ArrayView& array);

/// Whether each element of one lies exactly on the same element of the other.
bool same_elements(const ArrayView& a, const ArrayView& b);

// The next two are exact, but that they answer yes for strides too tangled to decide quickly.

bool share_bytes(const ArrayView& a, const ArrayView& b);
bool overlaps_itself(const ArrayView& array);

}  // namespace warpfuse
