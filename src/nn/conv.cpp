// The convolutions and their transposes: their checks, and their gradients.
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "gradient/custom.hpp"
#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "nn/convolution.hpp"
#include "nn/depthwise.hpp"
#include "support.hpp"
#include "warpfuse/nn.hpp"

namespace warpfuse::nn {
namespace {

Nodes define_convolution(const Node& node) {
  const ScopedValue cast(autocast_type(), {});
  const Convolution& conv = *convolution_of(node);
  const Expr x(node.operands[0]), other(node.operands[1]);
  return {(name(node) == convolution_name ? convolved_in_chunks(conv, x, other, std::nullopt)
                                          : weight_gradient_in_chunks(conv, x, other))
              .node()};
}

bool is_implicit_in(const Convolution& conv, DType dtype) {
  return itemsize(dtype) == 2 && suits_implicit_product(conv);
}

Expr conv_composite(std::string_view what, const Convolution& conv, const Spec& result,
                    const Expr& x, const Expr& other) {
  const kind::Composite kind{what, define_convolution, std::make_shared<const Convolution>(conv)};
  return Expr(make_node(kind, result.dtype, result.shape, {x.node(), other.node()}));
}

Expr convolved(const Convolution& conv, const Expr& x, const Expr& weight,
               const std::optional<Expr>& bias = std::nullopt) {
  if (!is_implicit_in(conv, x.dtype())) return convolved_in_chunks(conv, x, weight, bias);
  const Spec result{conv.result_shape(), x.dtype()};
  return conv.with_bias(conv_composite(convolution_name, conv, result, x, weight), bias);
}

Expr conv_weight_gradient(const Convolution& conv, const Expr& x, const Expr& cotangent) {
  if (!is_implicit_in(conv, x.dtype())) return weight_gradient_in_chunks(conv, x, cotangent);
  return conv_composite(weight_gradient_name, conv, {conv.weight_shape(), float32}, x, cotangent);
}

/// On the way back to the input, a stride would put zeros between the cotangent's pixels. Instead
/// each *phase*, a position modulo the stride, is a convolution of its own, with only the taps that
/// reach it. Neighbouring phases that slide alike are one, with channels for each.
struct PhaseRun {
  std::int64_t count = 1;
  Slide slide;  // over the cotangent. If it has no taps, these phases are zero
  /// Of the forward taps, the first phase has `first_tap`, and those after it by `tap_step`.
  std::int64_t first_tap = 0, tap_step = 1;

  /// Turns an axis of forward taps into [phases, taps].
  Expr weights(const Expr& weight, int axis) const {
    if (count == 1)
      return expand_dims(Expr(slice(weight.node(), axis, first_tap, slide.taps, tap_step)), axis);
    std::vector<Index> entries(axis, Slice{});
    entries.emplace_back(expand_dims(arange(count), 1) + first_tap + arange(slide.taps) * tap_step);
    return weight.at(entries).get(IndexMode::fill, 0);
  }
};

std::vector<PhaseRun> phase_runs(const Slide& forward) {
  const auto [inputs, outputs, taps, stride, dilation, before] = forward;
  const std::int64_t common = std::gcd(stride, dilation), tap_step = stride / common;
  const Slide unreached{outputs, ceil_div(before % stride + inputs, stride), 0};
  std::map<std::int64_t, std::int64_t> first_taps;  // by phase
  for (std::int64_t tap = 0; tap < std::min(taps, tap_step); ++tap)
    first_taps[tap * dilation % stride] = tap;
  std::vector<PhaseRun> runs;
  std::int64_t next = 0;
  for (const auto& [phase, first] : first_taps) {
    if (phase > next) runs.push_back({phase - next, unreached});
    next = phase + 1;
    Slide slide = unreached;
    slide.taps = ceil_div(taps - first, tap_step);
    slide.dilation = dilation / common;
    const std::int64_t last = first + (slide.taps - 1) * tap_step;
    slide.before = last * dilation / stride - before / stride;
    if (!runs.empty() && runs.back().slide == slide &&
        runs.back().first_tap + runs.back().count == first) {
      ++runs.back().count;
    } else {
      runs.push_back({1, slide, first, tap_step});
    }
  }
  if (next < stride) runs.push_back({stride - next, unreached});
  return runs;
}

/// The gradient of a convolution's input, which is also the transposed convolution.
class BackwardPhases {
 public:
  BackwardPhases(const Convolution& conv, const Expr& cotangent, const Expr& weight)
      : conv_(conv),
        cotangent_(cotangent),
        weight_(reshape(weight, conv.shape_of("goc" + conv.taps()))),
        phases_(std::string("qrs").substr(3 - conv.rank())),
        axes_(conv.image('c')) {
    axes_.insert(axes_.find('c'), phases_);
  }

  Expr interleaved() const {
    std::string woven = conv_.image('c');
    Shape whole = conv_.input_shape();
    const int first = conv_.channels_last ? 1 : 2;
    for (int i = 0; i < conv_.rank(); ++i) {
      const Slide& slide = conv_.slides[i];
      woven.insert(woven.find(conv_.pixels()[i]) + 1, 1, phases_[i]);
      whole[first + i] = round_up(slide.before % slide.stride + slide.inputs, slide.stride);
    }
    const Expr all = joined({});
    NodePtr x = reshape(reordered(all, axes_, woven), whole).node();
    for (int i = 0; i < conv_.rank(); ++i) {
      const Slide& slide = conv_.slides[i];
      x = slice(x, first + i, slide.before % slide.stride, slide.inputs);
    }
    return Expr(x);
  }

 private:
  /// All the phases that start with these runs.
  Expr joined(std::vector<PhaseRun> runs) const {
    const std::size_t axis = runs.size();
    if (axis == conv_.slides.size()) return part(runs);
    Exprs parts;
    runs.emplace_back();
    for (const PhaseRun& run : phase_runs(conv_.slides[axis])) {
      runs.back() = run;
      parts.push_back(joined(runs));
    }
    return parts.size() == 1 ? parts[0]
                             : concat(parts, static_cast<int>(axes_.find(phases_[axis])));
  }

  Expr part(const std::vector<PhaseRun>& runs) const {
    Convolution back = conv_;
    Shape counts;
    for (int i = 0; i < conv_.rank(); ++i) {
      back.slides[i] = runs[i].slide;
      counts.push_back(runs[i].count);
    }
    Shape shape = back.shape_of(back.image('c'));
    shape.insert(shape.begin() + static_cast<int>(axes_.find(phases_)), counts.begin(),
                 counts.end());
    if (std::ranges::count(back.slides, 0, &Slide::taps) > 0) return zeros(shape, weight_.dtype());

    back.flipped = true;
    back.inputs = conv_.outputs;
    back.outputs = element_count(counts) * conv_.inputs;
    // It may have many more pixels, which must not refuse a forward pass that is within the limit.
    while (element_count(chunk_counts(back, weight_.dtype())) > max_chunks)
      back.chunk_size = 2 * chunk_pixels(back, weight_.dtype());
    Expr taps = weight_;
    std::string order = "goc";
    for (int i = 0; i < conv_.rank(); ++i) {
      taps = runs[i].weights(taps, 3 + 2 * i);
      order += {phases_[i], conv_.taps()[i]};
    }
    const Expr turned = reordered(taps, order, 'g' + phases_ + "co" + conv_.taps());
    return reshape(convolved(back, cotangent_, reshape(turned, back.weight_shape())), shape);
  }

  const Convolution& conv_;
  Expr cotangent_, weight_;
  std::string phases_, axes_;  // the letters of the phases, and of a part
};

/// If it is `transposed`, `x` is a cotangent of `conv`.
Expr conv_with_gradients(const Convolution& conv, bool transposed, const Expr& x,
                         const Expr& weight, const std::optional<Expr>& bias) {
  if (conv.groups > 1 && (conv.inputs == 1 || (transposed && conv.outputs == 1)))
    return conv.with_bias(depthwise_conv(conv, transposed, x, weight), bias);
  const auto back = [&](const Expr& cotangent) {
    return BackwardPhases(conv, cotangent, weight).interleaved();
  };
  const auto backward = [&](const Exprs&, const Exprs& cotangents) {
    const Expr g = converted(cotangents[0], x.dtype());
    Exprs found = transposed ? Exprs{convolved(conv, g, weight), conv_weight_gradient(conv, g, x)}
                             : Exprs{back(g), conv_weight_gradient(conv, x, g)};
    std::vector<int> others(g.ndim());
    std::iota(others.begin(), others.end(), 0);
    std::erase(others, conv.channel_axis());
    if (bias) found.push_back(sum(widened(cotangents[0]), others));
    return found;
  };
  Exprs operands{x, weight};
  if (bias) operands.push_back(*bias);
  const Expr y = transposed ? conv.with_bias(back(x), bias) : convolved(conv, x, weight, bias);
  return with_rule({{y}, {x, weight}}, operands, backward)[0];
}

/// A call's arguments. Only a transposed one has an `output_padding`.
struct ConvCall {
  int rank = 0;
  ConvOptions options;
  std::optional<PerAxis> output_padding = {};

  std::string name() const {
    return fmt::format("conv{}{}d", output_padding ? "_transpose" : "", rank);
  }

  std::int64_t setting(std::string_view what, const PerAxis& given, int axis, int least) const {
    return checked_setting(name(), what, given.values, rank, axis, least);
  }

  /// `length` is the input's, along that axis of pixels.
  Slide checked_slide(int axis, std::int64_t length, std::int64_t taps) const {
    const char* side =
        rank == 1 ? "length" : std::array{"depth", "height", "width"}[3 - rank + axis];
    Slide slide{length, length, taps, setting("stride", options.stride, axis, 1),
                setting("dilation", options.dilation, axis, 1)};
    std::int64_t padding = 2 * setting("padding", options.padding, axis, 0);
    if (const auto named = options.padding.name; named && named != "valid") {
      if (named != "same")
        fail("{}: the padding '{}' is neither 'same' nor 'valid'", name(), *named);
      if (slide.stride > 1)
        fail("{}: 'same' padding needs a stride of 1, not {}", name(), slide.stride);
      padding = slide.span() - 1;
    }
    slide.before = padding / 2;
    if (output_padding) {
      const std::int64_t more = setting("output padding", *output_padding, axis, 0);
      if (more >= std::max(slide.stride, slide.dilation)) {
        fail("{}: the output padding {} must be less than the stride or the dilation", name(),
             more);
      }
      check_shape(name(), {length, slide.stride});
      slide.inputs = (length - 1) * slide.stride + slide.span() + more - padding;
      if (slide.inputs < 1) fail("{}: the result's {} would be {}", name(), side, slide.inputs);
    } else if (slide.span() > length + padding) {
      fail("{}: the kernel spans {} pixels, but the input's {} is only {} with its padding", name(),
           slide.span(), side, length + padding);
    } else {
      slide.outputs = (length + padding - slide.span()) / slide.stride + 1;
    }
    slide.stride = std::min(slide.stride, slide.inputs + padding);  // a longer one does the same
    return slide;
  }

  /// Or the one that it is the transpose of. `x` is the shape of a batch.
  Convolution checked(const Shape& x, const Shape& weight) const {
    const bool last = options.channels_last;
    const std::int64_t groups = options.groups, channels = last ? x.back() : x[1];
    if (groups < 1 || weight[0] % groups != 0) {
      fail("{}: {} {} channels cannot be split into {} groups", name(), weight[0],
           output_padding ? "input" : "output", groups);
    }
    if (output_padding ? channels != weight[0]
                       : channels % groups != 0 || channels / groups != weight[1]) {
      fail(
          "{}: with groups={}, a weight of shape {} cannot take the {} channels on the input's "
          "axis {}",
          name(), groups, weight, channels, last ? -1 : -1 - rank);
    }
    if (options.chunk_size && *options.chunk_size < 1)
      fail("{}: the chunk size {} is not positive", name(), *options.chunk_size);
    Convolution conv{.name = name(),
                     .images = x[0],
                     .groups = groups,
                     .inputs = weight[1],
                     .outputs = weight[0] / groups,
                     .channels_last = last,
                     .chunk_size = options.chunk_size};
    for (int axis = 0; axis < rank; ++axis)
      conv.slides.push_back(checked_slide(axis, x[(last ? 1 : 2) + axis], weight[2 + axis]));
    return conv;
  }

  Expr operator()(const Expr& input, const Expr& weight, const std::optional<Expr>& bias) const {
    const Shape& kernel = weight.shape();
    if (input.ndim() < rank + 1 || input.ndim() > rank + 2 || weight.ndim() != rank + 2 ||
        std::count(kernel.begin() + 2, kernel.end(), 0) > 0) {
      fail(
          "{}: the input {} must have {} or {} axes, and the weight {} must be [{} / groups, {}] "
          "with at least one tap",
          name(), input.shape(), rank + 1, rank + 2, kernel,
          output_padding ? "inputs, outputs" : "outputs, inputs",
          std::array{"length", "height, width", "depth, height, width"}[rank - 1]);
    }
    if (input.ndim() == rank + 1) return squeeze((*this)(expand_dims(input, 0), weight, bias), 0);
    const Convolution conv = checked(input.shape(), kernel);
    const Shape result = output_padding ? conv.input_shape() : conv.result_shape();
    check_shape(name(), result);
    if (const std::int64_t channels = result[conv.channel_axis()];
        bias && bias->shape() != Shape{channels}) {
      fail("{}: a bias of shape {} does not match {} output channels", name(), bias->shape(),
           channels);
    }
    const Expr x = autocast(input), filters = autocast(weight);
    const DType dtype = result_type({x, filters});
    if (!is_float(dtype) || itemsize(dtype) < 2)
      fail("{}: needs floats of 16 bits or more, not {}", name(), warpfuse::name(dtype));

    const auto shift = bias ? std::optional(autocast(*bias)) : std::nullopt;
    if (x.size() == 0 || filters.size() == 0) return conv.with_bias(zeros(result, dtype), shift);
    return conv_with_gradients(conv, output_padding.has_value(), converted(x, dtype),
                               converted(filters, dtype), shift);
  }
};

ConvCall transposed_call(int rank, const ConvTransposeOptions& given) {
  return {rank,
          {given.stride, ConvPadding(given.padding.values), given.dilation, given.groups,
           given.channels_last, given.chunk_size},
          given.output_padding};
}

}  // namespace

Expr conv1d(const Expr& input, const Expr& weight, const std::optional<Expr>& bias,
            const ConvOptions& options) {
  return ConvCall{1, options}(input, weight, bias);
}

Expr conv2d(const Expr& input, const Expr& weight, const std::optional<Expr>& bias,
            const ConvOptions& options) {
  return ConvCall{2, options}(input, weight, bias);
}

Expr conv3d(const Expr& input, const Expr& weight, const std::optional<Expr>& bias,
            const ConvOptions& options) {
  return ConvCall{3, options}(input, weight, bias);
}

Expr conv_transpose1d(const Expr& input, const Expr& weight, const std::optional<Expr>& bias,
                      const ConvTransposeOptions& options) {
  return transposed_call(1, options)(input, weight, bias);
}

Expr conv_transpose2d(const Expr& input, const Expr& weight, const std::optional<Expr>& bias,
                      const ConvTransposeOptions& options) {
  return transposed_call(2, options)(input, weight, bias);
}

Expr conv_transpose3d(const Expr& input, const Expr& weight, const std::optional<Expr>& bias,
                      const ConvTransposeOptions& options) {
  return transposed_call(3, options)(input, weight, bias);
}

}  // namespace warpfuse::nn
