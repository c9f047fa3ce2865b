#pragma once

#include "graph/node.hpp"

namespace warpfuse {

/// The narrow-float nodes whose float32 value is rounded to their type, for every consumer alike:
/// those in `stored`, casts, the operands of casts and products, and whatever is compared. A node
/// that only moves or selects values (a view, `where`, `max`) passes the need on to its operands,
/// so `x - max(x)` is zero at the maximum however the graph is cut. `order` is topological.
NodeSet rounded_nodes(const Nodes& order, NodeSet stored);

}  // namespace warpfuse
