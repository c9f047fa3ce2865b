#pragma once

#include <cstdint>

namespace warpfuse {

/// How a convolution's kernel slides along one axis: at output p, tap t reads the input at
/// p * stride + t * dilation - before. Outside the input, it reads zero.
struct Slide {
  std::int64_t inputs = 0, outputs = 0, taps = 1;
  std::int64_t stride = 1, dilation = 1, before = 0;
  bool operator==(const Slide&) const = default;

  std::int64_t span() const { return (taps - 1) * dilation + 1; }
  bool is_identity() const { return taps == 1 && stride == 1 && before == 0 && inputs == outputs; }
  /// How far past the last input the first tap of the last output lies.
  std::int64_t overhang() const { return (outputs - 1) * stride - before - (inputs - 1); }
};

}  // namespace warpfuse
