#pragma once

#include "graph/node.hpp"

namespace warpfuse {

/// A topological order in which intermediates die early. Materialize nodes keep their turns, and an
/// output is made as soon as the arrays that it shares with earlier ones are: a layer's weight
/// gradient then follows its activations' gradient, instead of keeping that alive to the end.
std::vector<NodePtr> running_order(const std::vector<NodePtr>& outputs);

}  // namespace warpfuse
