// A convolution's definition: its patches are stored and multiplied, a chunk at a time.
#include <algorithm>
#include <ranges>

#include "graph/views.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "nn/convolution.hpp"
#include "support.hpp"

namespace warpfuse::nn {
namespace {

/// For a chunk's patches and its product together.
constexpr std::int64_t conv_chunk_bytes = 1 << 28;
/// So many 16-bit channels fill a vector load.
constexpr std::int64_t vector_channels = 8;

/// Keeps only the outputs in `part`, and only the inputs that those read. Returns the latter.
Slice narrow_to(Slide& slide, const Slice& part) {
  const std::int64_t low = *part.start * slide.stride - slide.before;
  slide.outputs = *part.stop - *part.start;
  const std::int64_t reach = slide.span() - 1;  // negative if the taps go backwards
  const std::int64_t high =
      low + (slide.outputs - 1) * slide.stride + std::max<std::int64_t>(reach, 0) + 1;
  const auto first = std::clamp<std::int64_t>(std::min(low, low + reach), 0, slide.inputs);
  const auto end = std::clamp<std::int64_t>(high, 0, slide.inputs);
  slide.inputs = end - first;
  slide.before = first - low;
  return {first, end};
}

/// Equal parts of `length`.
std::vector<Slice> even_parts(std::int64_t length, std::int64_t count) {
  const std::int64_t step = ceil_div(length, count);
  std::vector<Slice> parts;
  for (std::int64_t first = 0; first < length; first += step) {
    parts.push_back({first, std::min(first + step, length)});
  }
  return parts;
}

/// Here images have their channels split into groups, and weights have their outputs split.
struct StoredPatches : Convolution {
  std::string filters() const { return "goc" + taps(); }

  /// A reshape after the bias would keep what follows out of the product.
  Expr forward(const Expr& x, const Expr& weight, const std::optional<Expr>& bias) const {
    if (is_pointwise()) return finished(pointwise(x, weight), bias);
    std::optional<Expr> y;
    for (const auto& [part, writes, reads] : chunks(x.dtype())) {
      const StoredPatches own{part};
      const Expr values = own.finished(own.product(x.at(reads).get(), weight), bias);
      if (!y) y = filled_like(values, result_shape(), 0);
      y = Expr(in_next_turn(y->at(writes).set(values).node()));
    }
    return *y;
  }

  Expr weight_gradient(const Expr& x, const Expr& cotangent) const {
    // The taps go in another order than in `forward`, or the planner would see that the patches
    // are the same, and keep them all from one pass to the other. One axis of them goes backwards.
    std::string turned = taps();
    std::ranges::reverse(turned);
    if (rank() == 1 && slides[0].taps > 1 && slides[0].dilation > 0) {
      StoredPatches mirrored = *this;
      mirrored.slides[0].before -= slides[0].span() - 1;
      mirrored.slides[0].dilation *= -1;
      return flip(mirrored.weight_gradient(x, cotangent), -1);
    }
    const auto [axes, weights] = layout(turned);
    const std::string formula = fmt::format("{},{}->{}", image('o'), axes, weights);
    std::optional<Expr> total;
    for (const auto& [part, writes, reads] : chunks(x.dtype())) {
      const Expr seen = StoredPatches{part}.stored_patches(x.at(reads).get(), axes);
      const Expr share = widened(einsum(formula, {cotangent.at(writes).get(), seen}));
      total = materialized(total ? *total + share : share);
    }
    return spread(*total, weights, filters());
  }

 private:
  struct PixelChunk {
    Convolution part;                  // the smaller convolution that makes it
    std::vector<Index> writes, reads;  // where it lies in the output and in the input
  };

  Expr finished(const Expr& y, const std::optional<Expr>& bias) const {
    return with_bias(reshape(y, result_shape()), bias);
  }

  static AxisMap places(std::string_view from, std::string_view to) {
    AxisMap axes;
    for (const char axis : from)
      axes.push_back({.step = 1, .axis = static_cast<int>(to.find(axis))});
    return axes;
  }

  /// Permutes and broadcasts.
  Expr spread(const Expr& x, std::string_view from, std::string_view to) const {
    return Expr(view(x.node(), shape_of(to), places(from, to)));
  }

  /// What each tap reads at each pixel. It is one gather, whatever the kernel's size.
  Expr patches(const Expr& x, std::string_view from, std::string_view to) const {
    if (is_pointwise()) return spread(x, from, to);
    const Shape shape = shape_of(to);
    if (x.size() == 0) return zeros(shape, x.dtype());  // a chunk that sees only padding
    AxisMap axes = without_unit_axes(places(from, to), shape);
    Nodes operands{x.node()};
    for (int i = 0; i < rank(); ++i) {
      axes[from.find(pixels()[i])] = {.index = 1 + i};
      operands.push_back(
          spread(sources_of(slides[i]), std::string{pixels()[i], taps()[i]}, to).node());
    }
    return Expr(make_node(kind::Gather{axes, OutOfRange::ignore}, x.dtype(), shape, operands));
  }

  /// The axes of the patches and of the weights, such that patches are quick to make. Runs of
  /// channels are whole aligned vectors, which is worth a transposed copy of an input that is
  /// smaller than its patches. With few channels, rows of pixels make longer runs.
  std::pair<std::string, std::string> layout(const std::string& order) const {
    const auto covers = [](const Slide& slide) {
      return slide.outputs * slide.taps >= slide.inputs;
    };
    const bool worth_a_copy = !is_pointwise() && std::ranges::all_of(slides, covers);
    if (inputs >= vector_channels && (channels_last || worth_a_copy)) {
      return {"gn" + pixels() + order + 'c', "go" + order + 'c'};
    }
    return {"gc" + order + 'n' + pixels(), "goc" + order};
  }

  Expr stored_patches(const Expr& x, std::string_view axes) const {
    if (channels_last || !axes.ends_with('c')) return patches(x, image('c'), axes);
    const std::string last = 'n' + pixels() + "gc";
    return patches(materialized(reordered(x, image('c'), last)), last, axes);
  }

  /// The product's columns are what lies last in the result.
  Expr product(const Expr& x, const Expr& weight) const {
    const auto [axes, weights] = layout(taps());
    const Expr a = stored_patches(x, axes), b = spread(weight, filters(), weights);
    return channels_last ? einsum(fmt::format("{},{}->{}", axes, weights, image('o')), {a, b})
                         : einsum(fmt::format("{},{}->{}", weights, axes, image('o')), {b, a});
  }

  /// The input is its own patches: one matrix with channels last, and else one for each image.
  Expr pointwise(const Expr& x, const Expr& weight) const {
    const Expr matrices = reshape(weight, shape_of("goc"));
    if (!channels_last) return matmul(matrices, reshape(x, {images, groups, inputs, -1}));
    return einsum(fmt::format("{},goc->{}", image('c'), image('o')), {x, matrices});
  }

  /// Whole images if one fits, or else whole planes, or whole rows, or parts of a row.
  std::vector<PixelChunk> chunks(DType dtype) const {
    const Shape lengths = shape_of('n' + pixels());
    const Shape counts = chunk_counts(*this, dtype);
    if (element_count(counts) > max_chunks) {
      fail(
          "{}: with a chunk_size of {} there are {} chunks, and the limit is {}; pass a larger one",
          name, chunk_pixels(*this, dtype), element_count(counts), max_chunks);
    }
    std::vector<PixelChunk> all;
    for (const Slice& n : even_parts(images, counts[0])) {
      std::vector<Index> at{n};
      if (!channels_last) at.emplace_back(ellipsis);
      all.push_back({*this, at, at});
      all.back().part.images = *n.stop - *n.start;
    }
    for (int axis = 0; axis < rank(); ++axis) {
      for (const PixelChunk& whole : std::exchange(all, {})) {
        for (const Slice& range : even_parts(lengths[1 + axis], counts[1 + axis])) {
          PixelChunk& chunk = all.emplace_back(whole);
          chunk.writes.emplace_back(range);
          chunk.reads.emplace_back(narrow_to(chunk.part.slides[axis], range));
        }
      }
    }
    return all;
  }
};

}  // namespace

std::int64_t chunk_pixels(const Convolution& conv, DType dtype) {
  const std::int64_t per_pixel =
      element_count(conv.shape_of("gc" + conv.taps())) + conv.groups * conv.outputs;
  return conv.chunk_size.value_or(
      std::max<std::int64_t>(conv_chunk_bytes / itemsize(dtype) / per_pixel, 1));
}

Shape chunk_counts(const Convolution& conv, DType dtype) {
  Shape counts = conv.shape_of('n' + conv.pixels());
  std::int64_t most = chunk_pixels(conv, dtype);
  for (std::int64_t& count : counts | std::views::reverse) {
    const std::int64_t length = count;
    count = ceil_div(length, std::clamp<std::int64_t>(most, 1, length));
    most /= length;
  }
  return counts;
}

Expr convolved_in_chunks(const Convolution& conv, const Expr& x, const Expr& weight,
                         const std::optional<Expr>& bias) {
  Expr taps = reshape(weight, conv.shape_of("goc" + conv.taps()));
  for (int axis = 3; conv.flipped && axis < taps.ndim(); ++axis) taps = flip(taps, axis);
  return StoredPatches{conv}.forward(reshape(x, conv.shape_of(conv.image('c'), &Slide::inputs)),
                                     taps, bias);
}

Expr weight_gradient_in_chunks(const Convolution& conv, const Expr& x, const Expr& cotangent) {
  return reshape(StoredPatches{conv}.weight_gradient(
                     reshape(x, conv.shape_of(conv.image('c'), &Slide::inputs)),
                     reshape(cotangent, conv.shape_of(conv.image('o')))),
                 conv.weight_shape());
}

}  // namespace warpfuse::nn
