// Cuts part of a graph out as a function of its own, and puts one back in.
#pragma once

#include "graph/node.hpp"

namespace warpfuse {

/// The graph that computes `outputs` from `inputs`. What they need besides is appended to `inputs`,
/// but for constants and the nodes that the graph `repeats` itself.
Graph enclose(const std::vector<NodePtr>& outputs, std::vector<NodePtr>& inputs,
              const NodeSet& repeats = {});

/// The graph's outputs, of these inputs.
std::vector<NodePtr> applied(const Graph& graph, const std::vector<NodePtr>& inputs);

}  // namespace warpfuse
