// Graph-to-graph passes that leave the kernels with less to know.
#pragma once

#include "graph/transform.hpp"
#include "step/step.hpp"

namespace warpfuse {

/// Merges equal nodes and all draws, finds sums of exponentials, and settles scatters.
std::vector<NodePtr> simplify(const std::vector<NodePtr>& outputs, const Signature& signature,
                              const Gpu& gpu);

/// The same scatter, in terms of those that a kernel can do whatever the order of its threads:
/// writes to distinct places, and atomic updates of 32 or 64 bits.
NodePtr settle_scatter(const NodePtr& scatter, bool deterministic);

/// The loop, whose step makes for itself the operands that cost less to make than to read: views,
/// and cheap maps of numbers, positions and smaller arrays.
NodePtr with_fewer_operands(const Node& loop);

}  // namespace warpfuse
