// Ordering a graph, rebuilding it, and cutting a part out of it.
#pragma once

#include <functional>
#include <unordered_map>

#include "graph/node.hpp"

namespace warpfuse {

/// The same operation on these operands: the node itself, if they are its own.
inline NodePtr with_operands(const NodePtr& node, Nodes operands) {
  if (operands == node->operands) return node;
  const OriginScope scope(node->origin);
  return make_node(node->kind, node->dtype, node->shape, std::move(operands));
}

/// Rebuilds a graph in topological `order`. `rule` gets each node, and the same with new operands.
/// What `order` leaves out stays as it is. The nodes that `rule` makes have the old one's origin.
Nodes transform(const Nodes& roots, const Nodes& order,
                const std::function<NodePtr(const Node& old, NodePtr)>& rule);

using Replacements = std::unordered_map<const Node*, NodePtr>;
/// The graph with other nodes in place of some. Those may be made of any that do not lead back to
/// the one they replace. It goes no further than `ends`.
Nodes replaced(const Nodes& roots, const Replacements& replacements, const NodeSet& ends = {});

/// A topological order in which intermediates die early. Materialize nodes keep their turns, and an
/// output is made as soon as the arrays that it shares with earlier ones are: a layer's weight
/// gradient then follows its activations' gradient, instead of keeping that alive to the end.
/// Of those that are ready at once, the `urgent` go first if they need only maps.
Nodes running_order(const Nodes& outputs, const NodeSet& urgent = {});

/// How often each node of `order` is an operand, or one of the `outputs`.
std::unordered_map<const Node*, int> use_counts(const Nodes& order, const Nodes& outputs = {});

/// The graph that computes `outputs` from `inputs`. What they need besides is appended to `inputs`,
/// but for constants and the nodes that the graph `repeats` itself.
Graph enclose(const Nodes& outputs, Nodes& inputs, const NodeSet& repeats = {});

/// The graph's outputs, of these inputs.
Nodes applied(const Graph& graph, const Nodes& inputs);

}  // namespace warpfuse
