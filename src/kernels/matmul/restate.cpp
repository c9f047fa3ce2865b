// Turns each traced product into Kernels, and array math around them where it needs that.
#include <algorithm>

#include "graph/transform.hpp"
#include "kernels/matmul/kernel.hpp"
#include "kernels/matmul/rewrites.hpp"
#include "kernels/tiled.hpp"
#include "math/products.hpp"
#include "math/promotion.hpp"

namespace warpfuse {
namespace {

/// Below this, a sum of products of int8 values cannot overflow an int32.
constexpr std::int64_t max_exact_k = 1 << 17;

/// About 20 microseconds, for the host to read a while_loop's condition and queue the next step.
constexpr double host_wait_clocks = 5 * launch_clocks;

/// Whether a sum beats that wait and cuBLASLt, even if it fetches an element for each term.
bool is_summed_sooner(const Node& product) {
  const Node &a = *product.operands[0], &b = *product.operands[1];
  const double rereads = 1.0 * product.size() * a.shape.back() - a.size() - b.size();
  return product.shape.size() < max_rank &&
         memory_clocks(rereads * itemsize(compute_type(product.dtype))) < host_wait_clocks;
}

/// For the copy of codes that are gathered, or that the loader cannot read where they lie.
double copying_clocks(const Expr& codes, const Signature& signature) {
  const double copy = memory_clocks(2.0 * codes.size() * itemsize(codes.dtype())) + launch_clocks;
  const Node& source = *view_source(codes.node().get());
  const auto* input = source.as<kind::Input>();
  if (input == nullptr) return source.is<kind::Gather>() ? copy : 0;
  const Layout layout = Layout::of(source.shape, signature.inputs[input->index].strides);
  const auto buffer = view_buffer(codes.node().get(), {.dtype = source.dtype, .layout = layout});
  return buffer && tma_row_reader.can_read(*buffer, codes.shape()) ? 0 : copy;
}

/// The product as a Kernel that computes one operand on the way in, if that is predicted to beat
/// storing the operand for the `plain` Kernel.
std::optional<Expr> with_prologue(const Node& plain, const Product& product,
                                  const Signature& signature, const Gpu& gpu) {
  using enum kind::Matmul::Control;
  if (itemsize(product.dtype) != 2 || product.is_quantized() || product.how.control == groups_k)
    return {};
  for (const int side : {1, 0}) {
    const Expr weights = side == 0 ? product.a.values : product.b.values.mT();
    auto found = side == 0 && product.control ? std::nullopt : Prologue::of(weights);
    if (!found) continue;
    const Expr codes = found->codes();
    MatmulOperands operands{.values = {product.a.values.node(), product.b.values.node()},
                            .arrays = found->arrays};
    operands.values[side] = (side == 0 ? codes : codes.mT()).node();
    MatmulConfig config{.how = product.how,
                        .prologue = std::make_shared<const Prologue>(*std::move(found)),
                        .prologue_side = side};
    const double unpacked_bytes =
        2.0 * weights.size() + 1.0 * codes.size() * itemsize(codes.dtype());
    // Only libraries reach a B200's own tensor cores, which are three times as fast as mma.sync.
    const double lead = gpu.has_tcgen05() && !gpu.portable ? 3 : 1;
    double least = memory_clocks(unpacked_bytes) + launch_clocks +
                   bare_clocks(MatmulShape(plain), product.dtype, gpu) / lead -
                   copying_clocks(codes, signature);
    std::optional<Expr> best;
    for (const int height : product.control ? std::vector{32, 64, 128} : std::vector{128}) {
      config.group_height = height;
      if (product.control) operands.control = kernel_table(product, height).node();
      const NodePtr kernel = matmul_node(config, plain.dtype, plain.shape, operands, gpu);
      if (!has_matmul_kernel(*kernel)) break;
      if (const double clocks = own_clocks(MatmulShape(*kernel), gpu); clocks < least)
        least = clocks, best = Expr(kernel);
    }
    if (best) return best;
  }
  return {};
}

Expr restated(const Expr& traced, const Signature& signature, const Gpu& gpu) {
  Expr kernel = as_kernel(traced, gpu);
  if (!traced.node()->is<kind::Matmul>()) return kernel;
  Product product = Product::of(*traced.node());
  if (const auto unpacking = with_prologue(*kernel.node(), product, signature, gpu))
    return *unpacking;
  if (!has_matmul_kernel(*kernel.node())) {
    if (product.is_quantized()) return restated(product.dequantized().result(), signature, gpu);
    if (product.control) return as_batch(product, gpu);
    const bool sums = gpu.avoids_libraries && is_summed_sooner(*traced.node());
    return emulated(product, signature, gpu).value_or(sums ? Expr(as_sum(*traced.node())) : kernel);
  }
  const bool is_exact = product.a.values.dtype() == int8 && product.b.values.dtype() == int8 &&
                        !product.a.scales && !product.b.scales &&
                        product.a.values.shape().back() < max_exact_k;
  if (!is_exact && !product.control) return kernel;
  if (is_exact) product.dtype = int32;
  if (product.control) product.control = kernel_table(product, group_tile_rows);
  return converted(as_kernel(product.result(), gpu), traced.dtype());
}

}  // namespace

Nodes expand_matmuls(const Nodes& traced, const Signature& signature, const Gpu& gpu) {
  Nodes outputs = join_summed_products(expand_convolutions(traced, gpu));
  Nodes order = topological_order(outputs);
  if (std::ranges::none_of(order, &Node::is<kind::Matmul>)) return outputs;
  // An emulation has Materialize nodes. The others are numbered anew, so that all keep their turns.
  const bool renumbers = std::ranges::any_of(order, [](const NodePtr& node) {
    return node->is<kind::Matmul>() && (itemsize(node->dtype) > 2 || node->operands.size() > 2 ||
                                        Product::of(*node).is_quantized());
  });
  if (renumbers) order = running_order(outputs);
  return transform(outputs, order, [&](const Node&, const NodePtr& node) {
    if (renumbers && node->is<kind::Materialize>()) return materialized(node->operands[0]);
    return node->is<kind::Matmul>() ? restated(Expr(node), signature, gpu).node() : node;
  });
}

}  // namespace warpfuse
