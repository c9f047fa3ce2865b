// One order for the operands of `+`, `*` and the like. It follows from what they compute, so the
// way that they were written changes no plan.
#pragma once

#include "graph/node.hpp"

namespace warpfuse {

/// The same graph, with commuting operands in that order.
Nodes with_operands_in_order(const Nodes& outputs);
/// The graph's own nodes, in the topological order of that one. It goes no further than `ends`.
Nodes canonical_order(const Nodes& outputs, const Nodes& ends = {});

/// The draws among the nodes, as they were traced. They take their numbers in that order.
Nodes draws_in(const Nodes& nodes);

}  // namespace warpfuse
