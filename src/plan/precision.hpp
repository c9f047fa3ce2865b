// Where fast instructions may stand in for exact ones.
#pragma once

#include "graph/rounding.hpp"

namespace warpfuse {

/// The float32 values from which every path reaches a narrow float before any step such as `floor`,
/// so that rounding hides the error of a fast instruction. `order` is topological.
NodeSet approximate_nodes(const std::vector<NodePtr>& order, const NodeSet& outputs,
                          const NodeSet& rounded);

/// Among those, fuses `a * b + c` and `a / (1 + exp(b))`. A part that has another use is left
/// alone, so that `x * s - max(x * s)` is still zero at the maximum.
std::vector<NodePtr> contract(const std::vector<NodePtr>& outputs);

}  // namespace warpfuse
