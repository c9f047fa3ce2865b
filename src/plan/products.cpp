#include "plan/products.hpp"

#include <algorithm>

#include "graph/order.hpp"
#include "graph/products.hpp"
#include "graph/promotion.hpp"
#include "graph/transform.hpp"
#include "kernels/matmul/product.hpp"
#include "plan/emulation.hpp"
#include "plan/grouped.hpp"

namespace warpfuse {
namespace {

/// Below this, a sum of products of int8 values cannot overflow an int32.
constexpr std::int64_t max_exact_k = 1 << 17;

/// Null if the node stays as it is.
NodePtr restated(const Node& node, const Signature& signature, const Gpu& gpu) {
  if (!node.is<kind::Matmul>()) return nullptr;
  Product product = Product::of(node);
  if (!has_matmul_kernel(node, gpu)) {
    if (product.is_quantized()) {
      const NodePtr plain = product.dequantized().result().node();
      const NodePtr further = restated(*plain, signature, gpu);
      return further ? further : plain;
    }
    if (product.control) return as_batch(product).node();
    const std::optional<Expr> emulation = emulated(product, signature, gpu);
    return emulation ? emulation->node() : nullptr;
  }
  const bool is_exact = product.a.values.dtype() == int8 && product.b.values.dtype() == int8 &&
                        !product.a.scales && !product.b.scales &&
                        product.a.values.shape().back() < max_exact_k;
  if (!is_exact && !product.control) return nullptr;
  if (is_exact) product.dtype = int32;
  if (product.control) product.control = kernel_table(product);
  return converted(product.result(), node.dtype).node();
}

}  // namespace

std::vector<NodePtr> rewrite_products(const std::vector<NodePtr>& outputs,
                                      const Signature& signature, const Gpu& gpu) {
  const auto may_change = [](const NodePtr& node) {
    return node->is<kind::Matmul>() && (itemsize(node->dtype) > 2 || node->operands.size() > 2 ||
                                        Product::of(*node).is_quantized());
  };
  if (std::ranges::none_of(topological_order(outputs), may_change)) return outputs;
  // An emulation has Stages. The others are numbered anew, so that all keep their turns.
  return transform(outputs, running_order(outputs), [&](const Node&, const NodePtr& node) {
    if (node->is<kind::Stage>()) return staged(node->operands[0]);
    const NodePtr changed = restated(*node, signature, gpu);
    return changed ? changed : node;
  });
}

}  // namespace warpfuse
