// A convolution as the product of its weights and its input's patches, a chunk at a time.
//
// Letters name the axes, as in einsum: n for images, h and w for pixels, i and j for the kernel's
// taps, g for groups, and c and o for one group's input and output channels.
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <string>
#include <tuple>

#include "gradient/custom.hpp"
#include "graph/views.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"
#include "warpfuse/nn.hpp"

namespace warpfuse::nn {
namespace {

/// For a chunk's patches and its product together.
constexpr std::int64_t conv_chunk_bytes = 1 << 28;
/// So many 16-bit channels fill a vector load.
constexpr std::int64_t vector_channels = 8;

/// How the kernel slides along one axis: at output p, tap t reads the input at
/// p * stride + t * dilation - before. Outside the input, it reads zero.
struct Slide {
  std::int64_t inputs = 0, outputs = 0, taps = 1;
  std::int64_t stride = 1, dilation = 1, before = 0;

  std::int64_t span() const { return (taps - 1) * dilation + 1; }
  bool is_identity() const { return taps == 1 && stride == 1 && before == 0 && inputs == outputs; }

  /// [outputs, taps]
  Expr sources() const {
    return expand_dims(arange(outputs) * stride - before, 1) + arange(taps) * dilation;
  }

  /// Keeps only the outputs in `part`, and only the inputs that those read. Returns the latter.
  Slice narrow_to(const Slice& part) {
    const std::int64_t low = *part.start * stride - before;
    outputs = *part.stop - *part.start;
    const auto first = std::clamp<std::int64_t>(low, 0, inputs);
    const auto end = std::clamp<std::int64_t>(low + (outputs - 1) * stride + span(), 0, inputs);
    inputs = end - first;
    before = first - low;
    return {first, end};
  }
};

/// The slide that takes a cotangent back to the input. A stride would put zeros between the
/// cotangent's pixels. Instead each *phase*, a position modulo the stride, gets channels of its
/// own, with only the taps that reach it.
struct BackSlide : Slide {
  explicit BackSlide(const Slide& slide)
      : forward(slide), phases(std::min(slide.stride, slide.span())) {
    inputs = slide.outputs;
    outputs = ceil_div(slide.before % slide.stride + slide.inputs, slide.stride);
    dilation = slide.stride == 1 ? slide.dilation : 1;
    taps = ceil_div(slide.span(), dilation * slide.stride);
    before = span() - 1 - slide.before / slide.stride;
  }

  /// Turns an axis of forward taps into [phases, taps].
  Expr weights(const Expr& weight, int axis) const {
    if (forward.stride == 1) return expand_dims(flip(weight, axis), axis);
    const Expr reach = expand_dims(arange(phases), 1) + flip(arange(taps)) * forward.stride;
    const Expr tap =
        where(reach % forward.dilation == 0, floor_divide(reach, forward.dilation), -1);
    std::vector<Index> entries(axis, Slice{});
    entries.emplace_back(tap);
    return weight.at(entries).get(IndexMode::fill, 0);
  }

  /// Turns two axes, [outputs, phases], into one of the forward inputs.
  Expr interleaved(const Expr& x, int axis) const {
    PadWidth unreached(x.ndim());
    unreached[axis + 1].second = forward.stride - phases;
    Shape shape = x.shape();
    shape[axis] *= forward.stride;
    shape.erase(shape.begin() + axis + 1);
    return Expr(slice(reshape(pad(x, unreached), shape).node(), axis,
                      forward.before % forward.stride, forward.inputs));
  }

  Slide forward;
  std::int64_t phases;
};

std::int64_t part_count(std::int64_t length, std::int64_t most) {
  return ceil_div(length, std::clamp<std::int64_t>(most, 1, length));
}

/// Equal parts of at most `most`, or of one.
std::vector<Slice> even_parts(std::int64_t length, std::int64_t most) {
  const std::int64_t step = ceil_div(length, part_count(length, most));
  std::vector<Slice> parts;
  for (std::int64_t first = 0; first < length; first += step) {
    parts.push_back({first, std::min(first + step, length)});
  }
  return parts;
}

/// Weights are "gocij", and images have their channels split into groups too. Nothing is empty.
struct Convolution {
  std::int64_t images = 0, groups = 1, inputs = 0, outputs = 0;
  Slide rows, columns;
  bool channels_last = false;
  /// Each sum is then too short for a product, and is a reduction whose patches are never stored.
  bool depthwise = false;
  std::optional<std::int64_t> chunk_size;

  /// The result has four axes. A reshape after the bias would keep what follows out of the product.
  Expr forward(const Expr& x, const Expr& weight, const std::optional<Expr>& bias) const {
    if (depthwise) return finished(sum_of_taps(x, weight), bias);
    if (is_pointwise()) return finished(pointwise(x, weight), bias);
    std::optional<Expr> y;
    for (const PixelChunk& chunk : chunks(x.dtype())) {
      const Convolution part = within(chunk);
      const Expr values = part.finished(part.product(x.at(chunk.reads).get(), weight), bias);
      if (!y) y = filled_like(values, result_shape(), 0);
      y = Expr(in_next_turn(y->at(chunk.writes).set(values).node()));
    }
    return *y;
  }

  Expr finished(const Expr& y, const std::optional<Expr>& bias) const {
    const Expr merged = reshape(y, result_shape());
    return bias ? merged + (channels_last ? *bias : expand_dims(*bias, {1, 2})) : merged;
  }

  /// One more convolution, of the cotangent.
  Expr input_gradient(const Expr& cotangent, const Expr& weight) const {
    const BackSlide down(rows), across(columns);
    Convolution back = *this;
    back.rows = static_cast<const Slide&>(down);
    back.columns = static_cast<const Slide&>(across);
    back.inputs = outputs;
    back.outputs = down.phases * across.phases * inputs;
    // It may have many more pixels, which must not refuse a forward pass that is within the limit.
    while (back.chunk_count(back.chunk_pixels(weight.dtype())) > max_chunks) {
      back.chunk_size = 2 * back.chunk_pixels(weight.dtype());
    }
    // r and s are the phases.
    const Expr turned = einsum("gocrisj->grscoij", {down.weights(across.weights(weight, 4), 3)});
    const Expr y = back.forward(cotangent, reshape(turned, back.shape_of("gocij")), std::nullopt);

    Shape split = back.shape_of(image('o'));
    const auto channels = split.erase(split.begin() + image('o').find('o'));
    split.insert(channels, {down.phases, across.phases, inputs});
    const Expr phased =
        einsum(channels_last ? "nhwgrsc->nhrwsgc" : "ngrschw->ngchrws", {reshape(y, split)});
    const int h = channels_last ? 1 : 3;
    return across.interleaved(down.interleaved(phased, h), h + 1);
  }

  /// A wide sum over the chunks.
  Expr weight_gradient(const Expr& x, const Expr& cotangent) const {
    // The taps go in another order than in `forward`, or the planner would see that the patches
    // are the same, and keep them all from one pass to the other.
    if (depthwise) {
      const std::string all = "gocjinhw";
      const Expr terms =
          widened(patches(x, image('c'), all)) * widened(spread(cotangent, image('o'), all));
      return sum(terms, {-3, -2, -1}).mT();
    }
    const auto [axes, filters] = layout("ji");
    const std::string formula = fmt::format("{},{}->{}", image('o'), axes, filters);
    std::optional<Expr> total;
    for (const PixelChunk& chunk : chunks(x.dtype())) {
      const Expr seen = within(chunk).stored_patches(x.at(chunk.reads).get(), axes);
      const Expr share = widened(einsum(formula, {cotangent.at(chunk.writes).get(), seen}));
      total = materialized(total ? *total + share : share);
    }
    return spread(*total, filters, "gocij");
  }

  /// The axes of an input ('c') or an output ('o').
  std::string image(char channel) const {
    return channels_last ? fmt::format("nhwg{}", channel) : fmt::format("ng{}hw", channel);
  }

  /// h and w count the output's pixels.
  Shape shape_of(std::string_view axes) const {
    const Shape all{images,       rows.outputs, columns.outputs, rows.taps,
                    columns.taps, groups,       inputs,          outputs};
    Shape shape;
    for (const char axis : axes) shape.push_back(all[std::string_view("nhwijgco").find(axis)]);
    return shape;
  }

  Shape result_shape() const {
    Shape shape = shape_of("nhw");
    shape.insert(channels_last ? shape.end() : shape.begin() + 1, groups * outputs);
    return shape;
  }

 private:
  struct PixelChunk {
    std::int64_t images = 0;
    Slide rows, columns;
    std::vector<Index> writes, reads = {};  // where it lies in the output and in the input
  };

  bool is_pointwise() const { return rows.is_identity() && columns.is_identity(); }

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
    axes[from.find('h')] = {.index = 1};
    axes[from.find('w')] = {.index = 2};
    return Expr(make_node(kind::Gather{axes, OutOfRange::ignore}, x.dtype(), shape,
                          {x.node(), spread(rows.sources(), "hi", to).node(),
                           spread(columns.sources(), "wj", to).node()}));
  }

  /// The axes of the patches and of the weights, such that patches are quick to make. Runs of
  /// channels are whole aligned vectors, which is worth a transposed copy of an input that is
  /// smaller than its patches. With few channels, rows of pixels make longer runs.
  std::pair<std::string, std::string> layout(const std::string& taps) const {
    const auto covers = [](const Slide& slide) {
      return slide.outputs * slide.taps >= slide.inputs;
    };
    const bool worth_a_copy = !is_pointwise() && covers(rows) && covers(columns);
    if (inputs >= vector_channels && (channels_last || worth_a_copy)) {
      return {"gnhw" + taps + "c", "go" + taps + "c"};
    }
    return {"gc" + taps + "nhw", "goc" + taps};
  }

  Expr stored_patches(const Expr& x, std::string_view axes) const {
    if (channels_last || !axes.ends_with('c')) return patches(x, image('c'), axes);
    return patches(materialized(einsum("ngchw->nhwgc", {x})), "nhwgc", axes);
  }

  /// The product's columns are what lies last in the result.
  Expr product(const Expr& x, const Expr& weight) const {
    const auto [axes, filters] = layout("ij");
    const Expr a = stored_patches(x, axes), b = spread(weight, "gocij", filters);
    return channels_last ? einsum(fmt::format("{},{}->nhwgo", axes, filters), {a, b})
                         : einsum(fmt::format("{},{}->ngohw", filters, axes), {b, a});
  }

  Expr sum_of_taps(const Expr& x, const Expr& weight) const {
    const std::string all = image('o') + "cij";
    // Neighbouring channels then find their weights side by side.
    const Expr filters = channels_last
                             ? spread(materialized(spread(weight, "gocij", "cijgo")), "cijgo", all)
                             : spread(weight, "gocij", all);
    const Expr terms = widened(patches(x, image('c'), all)) * widened(filters);
    return converted(sum(terms, {-3, -2, -1}), x.dtype());
  }

  /// The input is its own patches: one matrix with channels last, and else one for each image.
  Expr pointwise(const Expr& x, const Expr& weight) const {
    const Expr filters = reshape(weight, shape_of("goc"));
    if (channels_last) return einsum("nhwgc,goc->nhwgo", {x, filters});
    return reshape(matmul(filters, reshape(x, {images, groups, inputs, -1})), shape_of("ngohw"));
  }

  std::int64_t chunk_pixels(DType dtype) const {
    const std::int64_t per_pixel = element_count(shape_of("ijgc")) + groups * outputs;
    return chunk_size.value_or(
        std::max<std::int64_t>(conv_chunk_bytes / itemsize(dtype) / per_pixel, 1));
  }

  std::int64_t chunk_count(std::int64_t pixels) const {
    return part_count(images, pixels / columns.outputs / rows.outputs) *
           part_count(rows.outputs, pixels / columns.outputs) * part_count(columns.outputs, pixels);
  }

  /// Whole images if one fits, or else whole rows, or else parts of a row.
  std::vector<PixelChunk> chunks(DType dtype) const {
    const std::int64_t pixels = chunk_pixels(dtype);
    if (const std::int64_t count = chunk_count(pixels); count > max_chunks) {
      fail(
          "conv2d: with a chunk_size of {} there are {} chunks, and the limit is {}; pass a larger "
          "one",
          pixels, count, max_chunks);
    }
    const auto at = [&](const Slice& n, const Slice& h, const Slice& w) {
      return channels_last ? std::vector<Index>{n, h, w} : std::vector<Index>{n, ellipsis, h, w};
    };
    std::vector<PixelChunk> all;
    for (const Slice& n : even_parts(images, pixels / columns.outputs / rows.outputs)) {
      for (const Slice& h : even_parts(rows.outputs, pixels / columns.outputs)) {
        for (const Slice& w : even_parts(columns.outputs, pixels)) {
          PixelChunk& chunk =
              all.emplace_back(PixelChunk{*n.stop - *n.start, rows, columns, at(n, h, w)});
          chunk.reads = at(n, chunk.rows.narrow_to(h), chunk.columns.narrow_to(w));
        }
      }
    }
    return all;
  }

  /// The smaller convolution that makes one chunk.
  Convolution within(const PixelChunk& chunk) const {
    Convolution part = *this;
    std::tie(part.images, part.rows, part.columns) =
        std::tie(chunk.images, chunk.rows, chunk.columns);
    return part;
  }
};

/// Along the height or the width.
Slide checked_slide(std::int64_t inputs, std::int64_t taps, const Conv2dOptions& options,
                    std::int64_t HeightWidth::* side) {
  const auto setting = [&](std::string_view what, const HeightWidth& pair, int least) {
    if (pair.*side < least || pair.*side > std::numeric_limits<int>::max()) {
      fail("conv2d: the {} ({}, {}) must be from {} to 2^31 - 1", what, pair.height, pair.width,
           least);
    }
    return pair.*side;
  };
  Slide slide{inputs, 0, taps, setting("stride", options.stride, 1),
              setting("dilation", options.dilation, 1)};
  std::int64_t padding = 2 * setting("padding", options.padding.zeros, 0);
  if (const auto name = options.padding.name; name && name != "valid") {
    if (name != "same") fail("conv2d: the padding '{}' is neither 'same' nor 'valid'", *name);
    if (slide.stride > 1) fail("conv2d: 'same' padding needs a stride of 1, not {}", slide.stride);
    padding = slide.span() - 1;
  }
  if (slide.span() > inputs + padding) {
    fail("conv2d: the kernel spans {} pixels, but the input's {} is only {} with its padding",
         slide.span(), side == &HeightWidth::height ? "height" : "width", inputs + padding);
  }
  slide.before = padding / 2;
  slide.outputs = (inputs + padding - slide.span()) / slide.stride + 1;
  slide.stride = std::min(slide.stride, inputs + padding);  // a longer one gives the same result
  return slide;
}

/// `x` is the shape of a batch.
Convolution checked_convolution(const Shape& x, const Shape& weight, const Conv2dOptions& options) {
  const bool last = options.channels_last;
  const std::int64_t groups = options.groups, channels = x[last ? 3 : 1];
  if (groups < 1 || weight[0] % groups != 0) {
    fail("conv2d: {} output channels cannot be split into {} groups", weight[0], groups);
  }
  if (channels % groups != 0 || channels / groups != weight[1]) {
    fail(
        "conv2d: with groups={}, a weight of shape {} cannot take the {} channels on the input's "
        "axis {}",
        groups, weight, channels, last ? -1 : -3);
  }
  if (options.chunk_size && *options.chunk_size < 1) {
    fail("conv2d: the chunk size {} is not positive", *options.chunk_size);
  }
  return {.images = x[0],
          .groups = groups,
          .inputs = weight[1],
          .outputs = weight[0] / groups,
          .rows = checked_slide(x[last ? 1 : 2], weight[2], options, &HeightWidth::height),
          .columns = checked_slide(x[last ? 2 : 3], weight[3], options, &HeightWidth::width),
          .channels_last = last,
          .depthwise = groups > 1 && weight[1] == 1,
          .chunk_size = options.chunk_size};
}

Expr with_gradients(const Convolution& conv, const Expr& x, const Expr& weight,
                    const std::optional<Expr>& bias) {
  Exprs operands{x, weight};
  if (bias) operands.push_back(*bias);
  const auto backward = [&](const Exprs&, const Exprs& cotangents) {
    const Expr g = reshape(converted(cotangents[0], x.dtype()), conv.shape_of(conv.image('o')));
    Exprs found{conv.input_gradient(g, weight), conv.weight_gradient(x, g)};
    if (bias) found.push_back(sum(widened(cotangents[0]), {0, 2, conv.channels_last ? 1 : 3}));
    return found;
  };
  return with_rule({{conv.forward(x, weight, bias)}, {x, weight}}, operands, backward)[0];
}

}  // namespace

Expr conv2d(const Expr& input, const Expr& weight, const std::optional<Expr>& bias,
            const Conv2dOptions& options) {
  const Shape& kernel = weight.shape();
  if (input.ndim() < 3 || input.ndim() > 4 || weight.ndim() != 4 || kernel[2] * kernel[3] == 0) {
    fail(
        "conv2d: the input {} must have 3 or 4 axes, and the weight {} must be [outputs, inputs / "
        "groups, height, width] with at least one tap",
        input.shape(), kernel);
  }
  if (input.ndim() == 3) return squeeze(conv2d(expand_dims(input, 0), weight, bias, options), 0);
  if (bias && bias->shape() != Shape{kernel[0]}) {
    fail("conv2d: a bias of shape {} does not match {} output channels", bias->shape(), kernel[0]);
  }
  const Convolution conv = checked_convolution(input.shape(), kernel, options);
  const Expr x = autocast(input), filters = autocast(weight);
  const DType dtype = result_type({x, filters});
  if (!is_float(dtype) || itemsize(dtype) < 2) {
    fail("conv2d: needs floats of 16 bits or more, not {}", name(dtype));
  }

  const auto shift = bias ? std::optional(autocast(*bias)) : std::nullopt;
  if (x.size() == 0 || filters.size() == 0)
    return conv.finished(zeros(conv.result_shape(), dtype), shift);

  Shape grouped = input.shape();
  const auto channels = grouped.erase(grouped.begin() + (options.channels_last ? 3 : 1));
  grouped.insert(channels, {conv.groups, conv.inputs});
  return with_gradients(conv, reshape(converted(x, dtype), grouped),
                        reshape(converted(filters, dtype), conv.shape_of("gocij")), shift);
}

}  // namespace warpfuse::nn
