// Finds attention in plain array math. See chain.hpp.
#pragma once

#include <functional>

#include "graph/node.hpp"

namespace warpfuse {

/// For the planner: each chain that gains by it becomes an Attention node. Those with no softmax,
/// or whose weights are stored anyway, gain only where our products are about as fast as any, and
/// only in 16 bits with heads up to 256.
Nodes with_chains_fused(const Nodes& outputs, const std::function<bool(const Node&)>& has_kernel,
                        bool has_fast_products);

/// The same before differentiation, of the chains that depend on `variables`. Their gradients then
/// store no scores either.
Nodes with_active_chains_fused(const Nodes& outputs, const NodeSet& variables);

}  // namespace warpfuse
