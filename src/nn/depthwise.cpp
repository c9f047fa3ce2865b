// Depthwise convolution's Composite nodes, their definitions, and their gradients.
#include "nn/depthwise.hpp"

#include <algorithm>
#include <numeric>

#include "gradient/custom.hpp"
#include "graph/views.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"

namespace warpfuse::nn {
namespace {

constexpr std::string_view depthwise_name = "depthwise convolution";

/// Each product of an input and a factor, with an output's axes and then the taps.
Expr depthwise_terms(Depthwise conv, const Expr& x, const Expr& factors) {
  conv.summed = 1;
  Shape shape = conv.output_shape();
  shape.push_back(conv.taps());
  const Expr images = conv.multiplier > 1 ? repeat(x, conv.multiplier, conv.channel_axis()) : x;
  AxisMap sources = without_unit_axes(identity_axes(x.ndim()), shape);
  Nodes operands{images.node()};
  std::optional<Expr> meets;
  std::int64_t later_taps = conv.taps();
  for (int at = conv.first_pixel_axis(); const Slide& axis : conv.slides) {
    later_taps /= axis.taps;
    const Expr reach =
        floor_divide(arange(conv.taps()), later_taps) % axis.taps * axis.dilation - axis.before;
    Shape along(shape.size(), 1);
    along[at] = axis.outputs;
    const Expr output = reshape(arange(axis.outputs), along);
    if (conv.transposed && axis.stride > 1) {
      const Expr divides = (output - reach) % axis.stride == 0;
      meets = meets ? *meets & divides : divides;
    }
    const Expr input =
        conv.transposed ? floor_divide(output - reach, axis.stride) : output * axis.stride + reach;
    sources[at++] = {.index = static_cast<int>(operands.size())};
    operands.push_back(broadcast(input.node(), shape));
  }
  const Expr seen(make_node(kind::Gather{sources, OutOfRange::ignore}, x.dtype(), shape, operands));
  const Expr terms = widened(seen) * widened(factors);
  return meets ? where(*meets, terms, 0) : terms;
}

Nodes define_depthwise(const Node& node) {
  const Depthwise& conv = *depthwise_of(node);
  const Expr x(node.operands[0]), other(node.operands.back());
  if (conv.operand == Depthwise::Operand::offsets)
    return {pool_maxima_gradient(x, other, conv.pool()).node()};
  if (conv.operand == Depthwise::Operand::none)
    return {converted(pool_means_gradient(x, conv.pool(), conv.share), x.dtype()).node()};
  if (conv.for_weights()) {
    std::vector<int> others(x.ndim());
    std::iota(others.begin(), others.end(), 0);
    std::erase(others, conv.channel_axis());
    return {sum(depthwise_terms(conv, x, expand_dims(other, -1)), others).node()};
  }
  Shape by_channel = other.shape();
  if (!conv.channels_last) by_channel.insert(by_channel.begin() + 1, conv.slides.size(), 1);
  const Expr terms = depthwise_terms(conv, x, reshape(other, by_channel));
  Shape split = terms.shape();
  split[conv.channel_axis()] /= conv.summed;
  split.insert(split.begin() + conv.channel_axis() + 1, conv.summed);
  return {converted(sum(reshape(terms, split), {conv.channel_axis() + 1, -1}), x.dtype()).node()};
}

Expr depthwise_result(const Depthwise& conv, const Expr& x, const std::optional<Expr>& other) {
  Nodes operands{x.node()};
  if (other) operands.push_back(other->node());
  return Expr(make_node(
      kind::Composite{depthwise_name, define_depthwise, std::make_shared<Depthwise>(conv)},
      conv.for_weights() ? compute_type(x.dtype()) : x.dtype(),
      conv.for_weights() ? Shape{conv.filters, conv.taps()} : conv.output_shape(), operands));
}

/// The convolution that takes a cotangent back to the input, with the same weights.
Depthwise adjoint_of(Depthwise conv) {
  for (Slide& axis : conv.slides) std::swap(axis.inputs, axis.outputs);
  std::swap(conv.multiplier, conv.summed);
  conv.transposed = !conv.transposed;
  return conv;
}

Expr depthwise_weight_gradient(Depthwise conv, const Expr& x, const Expr& cotangent) {
  if (conv.transposed) return depthwise_weight_gradient(adjoint_of(conv), cotangent, x);
  const std::int64_t copies = std::exchange(conv.summed, 1);
  conv.operand = Depthwise::Operand::cotangent;
  return depthwise_result(conv, x,
                          copies > 1 ? repeat(cotangent, copies, conv.channel_axis()) : cotangent);
}

}  // namespace

const Depthwise* depthwise_of(const Node& node) {
  const auto* composite = node.as<kind::Composite>();
  return composite != nullptr && composite->name == depthwise_name
             ? static_cast<const Depthwise*>(composite->settings.get())
             : nullptr;
}

Pool Depthwise::pool() const { return {adjoint_of(*this).slides, channels_last ? 1 : 0}; }

std::int64_t Depthwise::taps() const {
  std::int64_t count = 1;
  for (const Slide& axis : slides) count *= axis.taps;
  return count;
}

Shape Depthwise::output_shape() const {
  Shape shape{images};
  for (const Slide& axis : slides) shape.push_back(axis.outputs);
  shape.insert(shape.begin() + channel_axis(), filters / summed);
  return shape;
}

Expr depthwise_conv(const Convolution& conv, bool transposed, const Expr& x, const Expr& weight) {
  const Depthwise plain{.slides = conv.slides,
                        .images = conv.images,
                        .filters = conv.groups * conv.inputs * conv.outputs,
                        .multiplier = conv.outputs,
                        .summed = conv.inputs,
                        .channels_last = conv.channels_last};
  const Depthwise own = transposed ? adjoint_of(plain) : plain;
  const Expr filters = reshape(weight, {own.filters, own.taps()});
  const auto backward = [&](const Exprs&, const Exprs& cotangents) {
    const Expr flow = converted(cotangents[0], x.dtype());
    return Exprs{depthwise_result(adjoint_of(own), flow, filters),
                 depthwise_weight_gradient(own, x, flow)};
  };
  return with_rule({{depthwise_result(own, x, filters)}, {x, filters}}, {x, filters}, backward)[0];
}

Expr spread_over_windows(const Pool& pool, const Expr& values, const std::optional<Expr>& offsets,
                         double share) {
  Depthwise conv{.slides = pool.slides,
                 .images = values.shape()[0],
                 .channels_last = pool.trailing > 0,
                 .operand = offsets ? Depthwise::Operand::offsets : Depthwise::Operand::none,
                 .share = share};
  conv.filters = values.shape()[conv.channel_axis()];
  return depthwise_result(adjoint_of(conv), values, offsets);
}

}  // namespace warpfuse::nn
