// Convolutions in which each group has one input channel.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "warpfuse/expr.hpp"

namespace warpfuse::nn {

/// Tap t joins output p and input `p * stride + t * dilation - before`. In a transposed
/// convolution, it joins input p and that output. What lies outside the input is zero.
struct DepthwiseAxis {
  std::int64_t outputs = 0, stride = 1, dilation = 1, before = 0;
  bool operator==(const DepthwiseAxis&) const = default;
};

/// `x` is [batch, channels, pixels...] or [batch, pixels..., channels], with 1 to 3 `axes` of
/// pixels. `weight` has the same float type, and is [channels * multiplier, 1, taps...] or
/// [channels, multiplier, taps...]. The caller has checked the shapes, and nothing is empty.
Expr depthwise_conv(const Expr& x, const Expr& weight, const std::optional<Expr>& bias,
                    const std::vector<DepthwiseAxis>& axes, bool channels_last,
                    bool transposed = false);

}  // namespace warpfuse::nn
