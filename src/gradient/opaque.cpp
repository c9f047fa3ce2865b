#include "gradient/derivatives.hpp"

#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

Expr scan_gradient(const Node& node, const Expr& g) {
  if (node.as<kind::Scan>()->reduction == Reduction::sum) {
    return flip(cumulative_sum(flip(g, -1), -1), -1);
  }
  // Products over windows that double have the right derivatives even where factors are zero.
  const Expr factors = variable(Expr(node.operands[0]));
  Expr products = factors;
  for (std::int64_t width = 1; width < g.shape().back(); width *= 2) {
    const Expr later = products(ellipsis, Slice{width}) * products(ellipsis, Slice{0, -width});
    products = concat({products(ellipsis, Slice{0, width}), later}, -1);
  }
  return *gradients({products}, {g}, {factors})[0];
}

/// Each is linear in all ranks' arrays together, and this is its transpose.
Expr collective_gradient(kind::Collective how, const Expr& g) {
  if (how.exchange == Exchange::all_gather) {
    how.exchange = Exchange::reduce_scatter;
  } else if (how.exchange == Exchange::reduce_scatter) {
    how.exchange = Exchange::all_gather;
  } else if (how.exchange == Exchange::shift) {
    how.by = how.size - how.by;
  }
  ++how.tag;
  how.serial = next_serial();
  return Expr(opaque_results(how, {g.node()})[0]);
}

}  // namespace

Expr opaque_gradient(const Node& node, const Expr& cotangent) {
  const auto* how = node.as<kind::Collective>();
  return how != nullptr ? collective_gradient(*how, cotangent) : scan_gradient(node, cotangent);
}

}  // namespace warpfuse
