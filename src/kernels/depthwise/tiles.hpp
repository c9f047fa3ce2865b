// How a depthwise convolution's outputs are shared out among threads. See footprint.cuh.
#pragma once

#include <array>

#include "nn/depthwise.hpp"
#include "step/gpu.hpp"

namespace warpfuse {

/// Output p meets tap t at the input (p * stride + t * dilation - before) / spread, if that is a
/// whole number. So a transposed convolution has a spread, and its taps in reverse.
struct TiledAxis {
  int axis = -1;  // of the arrays, if they have it
  std::int64_t inputs = 1, outputs = 1, taps = 1;
  std::int64_t stride = 1, dilation = 1, spread = 1, before = 0;
  int tile = 1;         // a thread's outputs
  bool looped = false;  // its taps are taken one at a time, rather than unrolled

  std::int64_t tiles() const;
  std::int64_t turns() const { return looped ? taps : 1; }
  std::int64_t unrolled() const { return taps / turns(); }
  /// The inputs between a tile's first and last.
  std::int64_t span() const;
};

/// The most elements that one access can move, in each array.
struct VectorLimits {
  int input = 1, output = 1;
};

struct DepthwiseTiles {
  static constexpr int threads = 128;

  std::array<TiledAxis, 3> axes;  // z, y and x
  int image_axis = 0;             // -1 if y has taken its place
  std::int64_t images = 1;
  int channels = 1;   // of a tile
  int pack_size = 1;  // of the outputs: along the channels if those are last, and else along x
  int input_run = 1;  // the same for the inputs
  /// Neighbouring threads take so many tiles along the channels, which make a chunk.
  std::int64_t lanes = 1, chunks = 1;

  std::int64_t turns() const { return axes[0].turns() * axes[1].turns() * axes[2].turns(); }
  std::int64_t unrolled() const { return axes[1].unrolled() * axes[2].unrolled(); }
  /// Of one channel.
  std::int64_t count() const {
    return images * axes[0].tiles() * axes[1].tiles() * axes[2].tiles();
  }
};

/// Whether the kernel wants its weights as [taps, filters], which is worth a step that copies them.
bool wants_taps_first(const nn::Depthwise& conv);

/// The tile that is predicted to be fastest.
DepthwiseTiles tile_depthwise(const nn::Depthwise& conv, DType dtype, VectorLimits limits,
                              const Gpu& gpu);

}  // namespace warpfuse
