// A Composite node means what its definition does. That gives its gradient, and its value wherever
// no family has kernels for it.
#pragma once

#include "gradient/reverse.hpp"

namespace warpfuse {

std::vector<Gradient> composite_gradients(const Node& node, const ResultCotangents& cotangents,
                                          const std::vector<bool>& wanted);

inline Nodes by_definition(const Node& node) { return node.as<kind::Composite>()->define(node); }

/// The graph without marks, and with what `results_of` gives in place of each Composite's Results.
Nodes expand_composites(const Nodes& outputs,
                        const std::function<Nodes(const Node&)>& results_of = by_definition);

}  // namespace warpfuse
