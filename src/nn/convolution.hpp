// A dense or grouped convolution of 1 to 3 axes, as the product of its weights and its input's
// patches. A pixel's patch is all that the kernel reads for it.
//
// Letters name the axes, as in einsum: n for images, d, h and w for pixels, i, j and k for the
// kernel's taps, g for groups, and c and o for one group's input and output channels.
#pragma once

#include <string>

#include "graph/node.hpp"
#include "graph/slide.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse::nn {

/// Arrays have the shapes that they have in `conv2d`, with a batch. Nothing is empty.
struct Convolution {
  std::string name;  // of the user's call
  std::int64_t images = 0, groups = 1, inputs = 0, outputs = 0;
  std::vector<Slide> slides;
  bool channels_last = false;
  std::optional<std::int64_t> chunk_size;
  /// The weight holds its taps in reverse order, as on the way back to an input.
  bool flipped = false;

  int rank() const { return static_cast<int>(slides.size()); }
  std::string pixels() const { return std::string("dhw").substr(3 - rank()); }
  std::string taps() const { return std::string("ijk").substr(3 - rank()); }
  /// The axes of an input ('c') or an output ('o'), with its channels split into groups.
  std::string image(char channel) const;
  /// d, h and w count the output's pixels, or else the input's.
  Shape shape_of(std::string_view axes, std::int64_t Slide::* side = &Slide::outputs) const;
  int channel_axis() const { return channels_last ? rank() + 1 : 1; }
  Shape input_shape() const;
  Shape result_shape() const;
  Shape weight_shape() const;

  bool is_pointwise() const;
  Expr with_bias(const Expr& y, const std::optional<Expr>& bias) const;
};

/// Permutes an array whose axes are named `from`.
Expr reordered(const Expr& x, std::string_view from, std::string_view to);
/// [outputs, taps]: where each reads the input.
Expr sources_of(const Slide& slide);

// The definition in array math, which stores the patches of a chunk of pixels at a time.

std::int64_t chunk_pixels(const Convolution& conv, DType dtype);
/// Along the images, and along each axis of pixels.
Shape chunk_counts(const Convolution& conv, DType dtype);
Expr convolved_in_chunks(const Convolution& conv, const Expr& x, const Expr& weight,
                         const std::optional<Expr>& bias);
/// A wide sum over the chunks.
Expr weight_gradient_in_chunks(const Convolution& conv, const Expr& x, const Expr& cotangent);

// In 16 bits, those two are mostly Composites, of which the matmul family makes implicit products.
// Their operands are the input, and the weight or the cotangent.

constexpr std::string_view convolution_name = "convolution";
constexpr std::string_view weight_gradient_name = "convolution's weight gradient";

/// Null unless the node is one of those.
const Convolution* convolution_of(const Node& node);

/// An implicit product takes so many channels of one tap in each step.
constexpr std::int64_t step_channels = 64;
/// Whether a step is to take a whole row of taps, since channels are so few.
bool folds_taps(const Convolution& conv);
bool suits_implicit_product(const Convolution& conv);

}  // namespace warpfuse::nn
