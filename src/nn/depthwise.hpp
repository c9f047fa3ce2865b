// Convolutions in which each group has one input channel.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "graph/node.hpp"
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

/// What the Composite nodes of a depthwise convolution and of its weights' gradient stand for. The
/// operands of the first are the input and the weights, [filters, taps]. Those of the second are the
/// input and the cotangent; it is never transposed, and nothing in it is summed.
struct Depthwise {
  struct Axis : DepthwiseAxis {
    std::int64_t inputs = 0, taps = 1;
    bool operator==(const Axis&) const = default;
  };

  std::vector<Axis> axes;
  std::int64_t images = 0, filters = 0;
  /// So many filters in a row read one input channel, and add to one output channel. One of the two
  /// is 1.
  std::int64_t multiplier = 1, summed = 1;
  bool channels_last = false, transposed = false;
  bool for_weights = false;

  /// None if the node is not one of those.
  static std::optional<Depthwise> of(const Node& node);

  std::int64_t taps() const;
  int channel_axis() const { return channels_last ? static_cast<int>(axes.size()) + 1 : 1; }
  int first_pixel_axis() const { return channels_last ? 1 : 2; }
  Shape output_shape() const;
  bool operator==(const Depthwise&) const = default;
};

}  // namespace warpfuse::nn
