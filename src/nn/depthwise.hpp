// Convolutions in which each group has one input channel, or else one output channel.
#pragma once

#include "nn/convolution.hpp"

namespace warpfuse::nn {

/// `conv` or its transpose, with gradients. `x` and `weight` have the same float type.
Expr depthwise_conv(const Convolution& conv, bool transposed, const Expr& x, const Expr& weight);

/// The settings of its Composite nodes. Their operands are the input and the weights, as [filters,
/// taps].
struct Depthwise {
  /// If it is transposed, tap t takes input p to the output p * stride + t * dilation - before.
  std::vector<Slide> slides;
  std::int64_t images = 0, filters = 0;
  /// So many filters in a row read one input channel, and add to one output channel. One of the two
  /// is 1.
  std::int64_t multiplier = 1, summed = 1;
  bool channels_last = false, transposed = false;
  /// The node then takes a cotangent in the weights' place, and gives their gradient. It is not
  /// transposed, and `summed` is 1.
  bool for_weights = false;
  bool operator==(const Depthwise&) const = default;

  std::int64_t taps() const;
  int channel_axis() const { return channels_last ? static_cast<int>(slides.size()) + 1 : 1; }
  int first_pixel_axis() const { return channels_last ? 1 : 2; }
  Shape output_shape() const;
};

/// Null unless the node is one of those.
const Depthwise* depthwise_of(const Node& node);

}  // namespace warpfuse::nn
