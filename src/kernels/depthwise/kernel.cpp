#include "kernels/depthwise/kernel.hpp"

#include <algorithm>

#include "gradient/composite.hpp"
#include "graph/pads.hpp"
#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "kernels/depthwise/tiles.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

bool has_dense_last_axis(const Buffer& buffer, const Shape& shape) {
  const auto strides = buffer.layout.strides_for(shape);
  return strides && buffer.alignment >= itemsize(buffer.dtype) &&
         (shape.back() == 1 || strides->back() == 1);
}

bool is_aligned_row_major(const Buffer& buffer, const Shape& shape) {
  return buffer.alignment >= vector_bytes && buffer.layout == Layout::row_major(shape);
}

constexpr Reader image_reader{has_dense_last_axis}, weight_reader{is_aligned_row_major};

/// Enough blocks to fill the GPU, and more if each still has several turns' work.
std::int64_t count_parts(const nn::Depthwise& conv, DType dtype, const Gpu& gpu) {
  constexpr int resident = 3, tiles_for_thread = 8;
  const int vector = vector_bytes / static_cast<int>(itemsize(dtype));
  const DepthwiseTiles tiles = tile_depthwise(conv, dtype, {vector, vector}, gpu);
  const std::int64_t rounds = ceil_div(tiles.count(), DepthwiseTiles::threads / tiles.lanes);
  const std::int64_t filling = resident * gpu.sm_count / (tiles.chunks * tiles.turns());
  const std::int64_t parts =
      std::clamp<std::int64_t>(std::max(filling, rounds / tiles_for_thread), 1, rounds);
  return ceil_div(rounds, ceil_div(rounds, parts));
}

NodePtr depthwise_kernel(const nn::Depthwise& conv, const NodePtr& x, const NodePtr& other,
                         const Gpu& gpu) {
  const Port input{"input", Port::Use::read, &image_reader};
  if (!conv.for_weights()) {
    using enum nn::Depthwise::Operand;
    const NodePtr filters = wants_taps_first(conv) ? Expr(other).mT().node() : other;
    return kernel_node(
        {.name = "depthwise", .noun = "a depthwise convolution", .takes_epilogue = true}, conv,
        x->dtype, conv.output_shape(),
        {{input, x},
         {{"weights", Port::Use::read, &weight_reader},
          conv.operand == weights ? filters : nullptr},
         {{"offsets", Port::Use::read, &image_reader}, conv.operand == offsets ? other : nullptr}});
  }
  const KernelInfo info{.name = "filter sums",
                        .noun = "a depthwise convolution's gradient",
                        .ends_group = "many blocks share each filter, and leave partial totals",
                        .can_write = [](const Node&, const Buffer&) { return false; }};
  const NodePtr parts =
      kernel_node(info, conv, compute_type(x->dtype),
                  {count_parts(conv, x->dtype, gpu), conv.filters, conv.taps()},
                  {{input, x}, {{"cotangent", Port::Use::read, &image_reader}, other}});
  return sum(Expr(parts), 0).node();
}

NodePtr reconfigured(const Node& kernel, const nn::Depthwise& conv, const NodePtr& input) {
  auto info = std::make_shared<KernelInfo>(*kernel_info(kernel));
  info->config = conv;
  Nodes operands = kernel.operands;
  operands[0] = input;
  return make_node(kind::Kernel{info}, kernel.dtype,
                   conv.for_weights() ? kernel.shape : conv.output_shape(), operands);
}

bool is_pixel_axis(const nn::Depthwise& conv, int axis) {
  return axis != 0 && axis != conv.channel_axis();
}

NodePtr without_padding(const NodePtr& kernel, nn::Depthwise conv) {
  const Node& padded = *kernel->operands[0];
  const auto* pad = padded.as<kind::Pad>();
  if (pad == nullptr || conv.operand == nn::Depthwise::Operand::offsets ||
      padded.operands.size() < 2 || known_double(Expr(padded.operands[1])) != 0.0) {
    return kernel;
  }
  for (int i = 0; i < std::ssize(padded.shape); ++i) {
    if (pad->edges[i] == Edge::none) continue;
    if (pad->edges[i] != Edge::surround || !is_pixel_axis(conv, i)) return kernel;
    Slide& axis = conv.slides[i - conv.first_pixel_axis()];
    axis.inputs = padded.operands[0]->shape[i];
    axis.before += pad->before[i] * (conv.transposed ? -axis.stride : 1);
  }
  return reconfigured(*kernel, conv, padded.operands[0]);
}

/// The convolution that makes only what the view takes, if that is a box of pixels.
std::optional<nn::Depthwise> narrowed_to(nn::Depthwise conv, const Node& box) {
  const Shape whole = conv.output_shape();
  if (box.operands[0]->shape != whole || box.shape.size() != whole.size()) return {};
  for (int i = 0; const AxisSource& from : box.as<kind::View>()->axes) {
    const std::int64_t length = box.shape[i];
    if (length > 1 && (from.axis != i || from.step != 1)) return {};
    if (is_pixel_axis(conv, i)) {
      Slide& axis = conv.slides[i - conv.first_pixel_axis()];
      axis.outputs = length;
      axis.before += from.start * (conv.transposed ? 1 : -axis.stride);
    } else if (length != whole[i]) {
      return {};
    }
    ++i;
  }
  return conv;
}

}  // namespace

Nodes expand_depthwise(const Nodes& outputs, const Signature&, const Gpu& gpu) {
  const auto is_ours = [](const NodePtr& node) { return nn::depthwise_of(*node) != nullptr; };
  if (std::ranges::none_of(topological_order(outputs), is_ours)) return outputs;
  return expand_composites(outputs, [&](const Node& node) {
    const nn::Depthwise* conv = nn::depthwise_of(node);
    if (conv == nullptr) return Nodes{};
    return Nodes{depthwise_kernel(*conv, node.operands[0], node.operands.back(), gpu)};
  });
}

Nodes fold_margins(const Nodes& outputs, const Signature&, const Gpu&) {
  const Nodes order = topological_order(outputs);
  const auto conv_of = [](const NodePtr& node) { return config_of<nn::Depthwise>(*node); };
  if (std::ranges::none_of(order, conv_of)) return outputs;
  auto uses = use_counts(order, outputs);

  // The maps that lead from a Kernel, each of which is all that reads the one before.
  std::unordered_map<const Node*, const Node*> leads_from;
  for (const NodePtr& node : order) {
    if (uses[node.get()] != 1) continue;
    if (conv_of(node) != nullptr && !conv_of(node)->for_weights())
      leads_from[node.get()] = node.get();
    for (const NodePtr& operand : node->operands) {
      if (node->is<kind::Map>() && leads_from.contains(operand.get()))
        leads_from.emplace(node.get(), leads_from.at(operand.get()));
    }
  }
  const auto boxed = [&](const auto& self, const Node& box, const Node* old,
                         const NodePtr& node) -> NodePtr {
    const auto conv = conv_of(node) != nullptr ? narrowed_to(*conv_of(node), box) : std::nullopt;
    if (!leads_from.contains(old) || (!conv && !node->is<kind::Map>()))
      return view(node, box.shape, box.as<kind::View>()->axes);
    if (conv) return reconfigured(*node, *conv, node->operands[0]);
    Nodes operands;
    for (std::size_t i = 0; i < node->operands.size(); ++i)
      operands.push_back(self(self, box, old->operands[i].get(), node->operands[i]));
    return make_node(node->kind, node->dtype, box.shape, operands);
  };
  return transform(outputs, order, [&](const Node& old, const NodePtr& node) {
    if (const nn::Depthwise* conv = conv_of(node)) return without_padding(node, *conv);
    const Node* source = old.is<kind::View>() ? old.operands[0].get() : nullptr;
    if (!leads_from.contains(source) ||
        !narrowed_to(*config_of<nn::Depthwise>(*leads_from.at(source)), old)) {
      return node;
    }
    return boxed(boxed, old, source, node->operands[0]);
  });
}

}  // namespace warpfuse
