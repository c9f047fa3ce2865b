// Turns each traced product into Kernels, and array math around them where it needs that.
#include <algorithm>

#include "graph/transform.hpp"
#include "kernels/matmul/kernel.hpp"
#include "kernels/matmul/rewrites.hpp"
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

Expr restated(const Expr& traced, bool has_epilogue, const Signature& signature, const Gpu& gpu) {
  Expr kernel = as_kernel(traced, gpu);
  if (!traced.node()->is<kind::Matmul>()) return kernel;
  Product product = Product::of(*traced.node());
  if (const auto skinny = with_prologue(product, has_epilogue, signature, gpu)) return *skinny;
  if (!has_matmul_kernel(*kernel.node())) {
    if (product.is_quantized())
      return restated(product.dequantized().result(), has_epilogue, signature, gpu);
    if (product.control) return as_batch(product, gpu);
    const bool sums = gpu.avoids_libraries && is_summed_sooner(*traced.node());
    return emulated(product, signature, gpu).value_or(sums ? Expr(as_sum(*traced.node())) : kernel);
  }
  const bool is_exact = product.a.values.dtype() == int8 && product.b.values.dtype() == int8 &&
                        !product.a.scales && !product.b.scales &&
                        product.a.values.shape().back() < max_exact_k;
  if (!is_exact && !product.control) return kernel;
  if (is_exact) product.dtype = int32;
  if (product.control) product.control = kernel_table(product);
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
  NodeSet read_by_math;
  for (const NodePtr& node : order) {
    if (!node->is<kind::Map, kind::Reduce>()) continue;
    for (const NodePtr& operand : node->operands) read_by_math.insert(view_source(operand.get()));
  }
  return transform(outputs, order, [&](const Node& old, const NodePtr& node) {
    if (renumbers && node->is<kind::Materialize>()) return materialized(node->operands[0]);
    if (!node->is<kind::Matmul>()) return node;
    return restated(Expr(node), read_by_math.contains(&old), signature, gpu).node();
  });
}

}  // namespace warpfuse
