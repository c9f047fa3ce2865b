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

/// A node holds each of these as a constant operand, after its two arrays.
void each_setting(Depthwise& conv, const auto& visit) {
  const auto each = [&](auto&... settings) { (visit(settings), ...); };
  auto rank = conv.axes.size();
  each(rank, conv.images, conv.filters, conv.multiplier, conv.summed, conv.channels_last,
       conv.transposed, conv.for_weights);
  conv.axes.resize(rank);
  for (Depthwise::Axis& axis : conv.axes)
    each(axis.inputs, axis.outputs, axis.taps, axis.stride, axis.dilation, axis.before);
}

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
  for (int at = conv.first_pixel_axis(); const Depthwise::Axis& axis : conv.axes) {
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
    const Expr input = conv.transposed ? floor_divide(output - reach, axis.stride)
                                       : output * axis.stride + reach;
    sources[at++] = {.index = static_cast<int>(operands.size())};
    operands.push_back(broadcast(input.node(), shape));
  }
  const Expr seen(make_node(kind::Gather{sources, OutOfRange::ignore}, x.dtype(), shape, operands));
  const Expr terms = widened(seen) * widened(factors);
  return meets ? where(*meets, terms, 0) : terms;
}

/// Over the images and the pixels.
Expr sum_for_channels(const Depthwise& conv, const Expr& x) {
  std::vector<int> axes(conv.axes.size() + 2);
  std::iota(axes.begin(), axes.end(), 0);
  axes.erase(axes.begin() + conv.channel_axis());
  return sum(x, axes);
}

/// The first axis of `x` goes where an image has its channels.
Expr along_channels(const Depthwise& conv, const Expr& x) {
  Shape shape = x.shape();
  if (!conv.channels_last) shape.insert(shape.begin() + 1, conv.axes.size(), 1);
  return reshape(x, shape);
}

Nodes define_depthwise(const Node& node) {
  const Depthwise conv = *Depthwise::of(node);
  const Expr x(node.operands[0]), other(node.operands[1]);
  if (conv.for_weights)
    return {sum_for_channels(conv, depthwise_terms(conv, x, expand_dims(other, -1))).node()};
  const Expr terms = depthwise_terms(conv, x, along_channels(conv, other));
  Shape split = terms.shape();
  split[conv.channel_axis()] /= conv.summed;
  split.insert(split.begin() + conv.channel_axis() + 1, conv.summed);
  return {converted(sum(reshape(terms, split), {conv.channel_axis() + 1, -1}), x.dtype()).node()};
}

Expr depthwise_result(Depthwise conv, const Expr& x, const Expr& other) {
  Nodes operands{x.node(), other.node()};
  each_setting(conv, [&](auto setting) {
    operands.push_back(constant(static_cast<std::int64_t>(setting), int64));
  });
  const NodePtr node =
      make_node(kind::Composite{depthwise_name, define_depthwise}, float32, {}, operands);
  return Expr(conv.for_weights
                  ? result_of(node, 0, compute_type(x.dtype()), {conv.filters, conv.taps()})
                  : result_of(node, 0, x.dtype(), conv.output_shape()));
}

/// The convolution that takes a cotangent back to the input, with the same weights.
Depthwise adjoint_of(Depthwise conv) {
  for (Depthwise::Axis& axis : conv.axes) std::swap(axis.inputs, axis.outputs);
  std::swap(conv.multiplier, conv.summed);
  conv.transposed = !conv.transposed;
  return conv;
}

Expr depthwise_weight_gradient(Depthwise conv, const Expr& x, const Expr& cotangent) {
  if (conv.transposed) return depthwise_weight_gradient(adjoint_of(conv), cotangent, x);
  const std::int64_t copies = std::exchange(conv.summed, 1);
  conv.for_weights = true;
  return depthwise_result(conv, x,
                          copies > 1 ? repeat(cotangent, copies, conv.channel_axis()) : cotangent);
}

}  // namespace

std::optional<Depthwise> Depthwise::of(const Node& node) {
  if (!node.is<kind::Composite>() || name(node) != depthwise_name) return {};
  Depthwise conv;
  auto next = node.operands.begin() + 2;
  each_setting(conv, [&]<class T>(T& setting) {
    setting = static_cast<T>(std::get<std::int64_t>(*known_value(Expr(*next++))));
  });
  return conv;
}

std::int64_t Depthwise::taps() const {
  std::int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.taps;
  return count;
}

Shape Depthwise::output_shape() const {
  Shape shape{images};
  for (const Axis& axis : axes) shape.push_back(axis.outputs);
  shape.insert(shape.begin() + channel_axis(), filters / summed);
  return shape;
}

Expr depthwise_conv(const Expr& x, const Expr& weight, const std::optional<Expr>& bias,
                    const std::vector<DepthwiseAxis>& axes, bool channels_last, bool transposed) {
  Depthwise conv{.images = x.shape()[0],
                 .filters = weight.shape()[0] * weight.shape()[1],
                 .channels_last = channels_last,
                 .transposed = transposed};
  for (std::size_t i = 0; i < axes.size(); ++i)
    conv.axes.push_back({axes[i], x.shape()[conv.first_pixel_axis() + i], weight.shape()[2 + i]});
  conv.multiplier = conv.filters / x.shape()[conv.channel_axis()];

  const Expr images = fixed(x), filters = reshape(fixed(weight), {conv.filters, conv.taps()});
  const auto backward = [&](const Exprs&, const Exprs& cotangents) {
    const Expr flow = converted(cotangents[0], x.dtype());
    return Exprs{depthwise_result(adjoint_of(conv), flow, filters),
                 depthwise_weight_gradient(conv, images, flow)};
  };
  const Exprs operands{images, filters};
  const Expr y =
      with_rule({{depthwise_result(conv, images, filters)}, operands}, operands, backward)[0];
  return bias ? y + along_channels(conv, *bias) : y;
}

}  // namespace warpfuse::nn
