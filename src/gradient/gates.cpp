#include "gradient/gates.hpp"

#include <algorithm>
#include <ranges>

#include "support.hpp"

namespace warpfuse {

bool keeps_zeros(const Node& node) {
  if (const auto* map = node.as<kind::Map>()) {
    return is_among(map->op, {Op::add, Op::subtract, Op::negative, Op::where, Op::alias, Op::copy,
                              Op::convert, Op::cast});
  }
  return node.kind == Kind(kind::Reduce{Reduction::sum}) ||
         node.is<kind::View, kind::Reshape, kind::Concat, kind::Gather, kind::Scatter,
                 kind::Materialize, kind::Result>();
}

void add_condition(Conditions& conditions, const Node& node, const NodePtr& when) {
  NodePtr& known = conditions.try_emplace(&node, when).first->second;
  if (known == when) return;
  known = known && when ? make_node(kind::Map{Op::bitwise_or}, bool_, {}, {known, when}) : nullptr;
}

Conditions flow_conditions(const Nodes& outputs, const Nodes& conditions, const Nodes& order) {
  Conditions found;
  for (std::size_t i = 0; i < outputs.size(); ++i) add_condition(found, *outputs[i], conditions[i]);
  for (const NodePtr& node : order | std::views::reverse) {
    if (!found.contains(node.get())) continue;
    const NodePtr when = found.at(node.get());
    for (const NodePtr& operand : differentiable_operands(*node))
      add_condition(found, *operand, when);
  }
  return found;
}

bool meets_slopes(const Nodes& order, const Conditions& conditions, const NodeSet& active) {
  return std::ranges::any_of(order, [&](const NodePtr& node) {
    const auto when = conditions.find(node.get());
    return when != conditions.end() && when->second && !keeps_zeros(*node) &&
           std::ranges::any_of(differentiable_operands(*node), [&](const NodePtr& operand) {
             return active.contains(operand.get());
           });
  });
}

}  // namespace warpfuse
