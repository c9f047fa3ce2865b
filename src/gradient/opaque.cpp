#include "gradient/derivatives.hpp"

#include "graph/transform.hpp"
#include "support.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

constexpr std::int64_t max_unrolled_nodes = 50000;

/// The nodes of one step, with its own loops written out. It counts no further than the limit.
std::int64_t unrolled_nodes(const Graph& step) {
  std::int64_t total = 0;
  for (const NodePtr& node : topological_order(step.outputs)) {
    const auto* loop = node->as<kind::Loop>();
    total += loop != nullptr
                 ? std::min(loop->count, max_unrolled_nodes) * unrolled_nodes(*loop->step)
                 : 1;
  }
  return std::min(total, max_unrolled_nodes + 1);
}

/// Through the steps, written out one after another.
std::vector<Gradient> loop_gradients(const Node& node, const ResultCotangents& cotangents,
                                     const std::vector<bool>& wanted) {
  const auto& [step, count, states, serial] = *node.as<kind::Loop>();
  const std::int64_t most = max_unrolled_nodes / unrolled_nodes(*step);
  if (count > most) {
    fail("iterate: a gradient keeps every step, so it takes at most {} of these steps, not {}",
         most, count);
  }
  Nodes inputs = node.operands;
  const Exprs variables = make_variables(inputs, wanted);
  Exprs outputs, flows;
  for (std::int64_t number = 0; number < count; ++number) {
    const Nodes results = applied(*step, inputs);
    for (const auto& [index, cotangent] : cotangents) {
      if (index < states && number + 1 < count) continue;
      outputs.emplace_back(results[index]);
      flows.push_back(index < states ? cotangent : cotangent[number]);
    }
    for (int i = 0; i < states; ++i) inputs[i] = materialized(results[i]);
  }
  return gradients(outputs, flows, variables);
}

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

std::vector<Gradient> opaque_gradients(const NodePtr& node, const ResultCotangents& cotangents,
                                       const std::vector<bool>& wanted) {
  if (node->is<kind::Scan>()) return {scan_gradient(*node, cotangents.at(0))};
  if (const auto* how = node->as<kind::Collective>())
    return {collective_gradient(*how, cotangents.at(0))};
  return loop_gradients(*node, cotangents, wanted);
}

}  // namespace warpfuse
