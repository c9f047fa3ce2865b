// Convolutions in which each group has one input channel, or else one output channel. The
// gradient of a pool is one too, with no weights.
#pragma once

#include "nn/convolution.hpp"
#include "nn/pooling.hpp"

namespace warpfuse::nn {

/// `conv` or its transpose, with gradients. `x` and `weight` have the same float type.
Expr depthwise_conv(const Convolution& conv, bool transposed, const Expr& x, const Expr& weight);

/// With a longer stride, the kernels take a transposed convolution's taps one at a time.
constexpr std::int64_t max_unrolled_stride = 4;

/// Adds each value of a batch of pooled images to the elements of its window: to the one at its
/// offset, or else a share of it to all of them.
Expr spread_over_windows(const Pool& pool, const Expr& values, const std::optional<Expr>& offsets,
                         double share);

/// The settings of those Composite nodes, whose first operand is the input.
struct Depthwise {
  /// What the second is, if there is one.
  enum class Operand : std::uint8_t {
    weights,    // [filters, taps]
    cotangent,  // the node gives the weights' gradient. It is not transposed, and `summed` is 1
    offsets,    // one for each input, which meets only that tap
    none,
  };

  /// If it is transposed, tap t takes input p to the output p * stride + t * dilation - before.
  std::vector<Slide> slides;
  std::int64_t images = 0, filters = 0;
  /// So many filters in a row read one input channel, and add to one output channel. One of the two
  /// is 1.
  std::int64_t multiplier = 1, summed = 1;
  bool channels_last = false, transposed = false;
  Operand operand = Operand::weights;
  /// Every tap's weight, with no second operand. A sum that was scaled later might overflow first.
  double share = 1;
  bool operator==(const Depthwise&) const = default;

  bool for_weights() const { return operand == Operand::cotangent; }
  /// That of a pool's gradient.
  Pool pool() const;
  std::int64_t taps() const;
  int channel_axis() const { return channels_last ? static_cast<int>(slides.size()) + 1 : 1; }
  int first_pixel_axis() const { return channels_last ? 1 : 2; }
  Shape output_shape() const;
};

/// Null unless the node is one of those.
const Depthwise* depthwise_of(const Node& node);

}  // namespace warpfuse::nn
