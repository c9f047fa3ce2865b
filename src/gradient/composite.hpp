// A Composite node means what its definition does. That gives its gradient, and its value wherever
// no family has kernels for it.
#pragma once

#include "gradient/reverse.hpp"

namespace warpfuse {

inline Nodes by_definition(const Node& node) { return node.as<kind::Composite>()->define(node); }

/// Those of the node's operands, through the array math that `define` makes its results of.
std::vector<Gradient> gradients_by_definition(const Node& node, const ResultCotangents& cotangents,
                                              const std::vector<bool>& wanted,
                                              Nodes (*define)(const Node&) = by_definition);

/// The graph without marks, and with what `results_of` gives in place of each Composite's Results.
/// Where it gives none, the Composite stays.
Nodes expand_composites(const Nodes& outputs,
                        const std::function<Nodes(const Node&)>& results_of = by_definition);

}  // namespace warpfuse
