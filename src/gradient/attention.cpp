#include "gradient/attention.hpp"

#include <algorithm>

#include "gradient/attention_definition.hpp"
#include "gradient/composite.hpp"
#include "graph/transform.hpp"
#include "math/promotion.hpp"

namespace warpfuse {
namespace {

/// For what has no kernel to go back through: a paged cache, or a gradient's own gradient.
Nodes differentiable_results(const Node& node) {
  Nodes results;
  for (const Gradient& result : results_by_definition(node, {.differentiable = true}))
    results.push_back(result ? result->node() : nullptr);
  return results;
}

}  // namespace

std::vector<Gradient> attention_gradients(const NodePtr& node, const ResultCotangents& cotangents,
                                          const std::vector<bool>& wanted) {
  const auto* attention = node->as<kind::Attention>();
  if (attention == nullptr || attention->rules->paged) {
    return gradients_by_definition(*node, cotangents, wanted, differentiable_results);
  }
  const Expr out(node);
  const Expr d_out = cotangents.contains(0) ? cotangents.at(0) : zeros_like(out);
  Expr delta = sum(widened(d_out) * widened(out), -1);
  if (cotangents.contains(1)) delta -= cotangents.at(1);
  if (cotangents.contains(2)) delta -= cotangents.at(2)[1];  // the peak counts as a constant
  Expr statistics = stacked_statistics(node);
  delta = where(SoftmaxStatistics::unstacked(statistics).blind(), 0, delta);
  if (!attention->rules->normalizes())
    statistics = zeros_like(statistics), delta = zeros_like(delta);

  Nodes operands = node->operands;
  for (const Expr& more : {d_out, statistics, delta}) {
    operands.push_back(more.node());
  }
  const NodePtr all =
      make_node(kind::AttentionGradient{attention->rules, wanted}, float32, {}, operands);
  std::vector<Gradient> flows(wanted.size());
  for (int i = 0; i < std::ssize(wanted); ++i) {
    const Node& of = *operands[i];
    if (wanted[i]) flows[i] = Expr(result_of(all, i, cotangent_type(of.dtype), of.shape));
  }
  return flows;
}

Exprs with_known_results(const Exprs& roots, const Expr& attended, const Exprs& known) {
  const NodePtr& made = attended.raw_node();
  const Nodes nodes = nodes_of(roots);
  Expr statistics = known.at(1);
  if (const auto* attention = made->as<kind::Attention>();
      attention != nullptr && statistics.ndim() < attended.ndim()) {
    statistics = stack({statistics / attention->rules->scale, zeros_like(statistics)});
  }
  const auto is_operand = [&](const Node& node) {
    return std::ranges::count(made->operands, &node, &NodePtr::get) > 0;
  };
  const Nodes rebuilt = transform(
      nodes, topological_order(nodes, is_operand), [&](const Node& old, const NodePtr& node) {
        if (&old == made.get()) return known.at(0).node();
        return old.is<kind::Result>() && old.operands[0] == made ? statistics.node() : node;
      });
  return {rebuilt.begin(), rebuilt.end()};
}

}  // namespace warpfuse
