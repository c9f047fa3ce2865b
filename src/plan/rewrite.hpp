// Graph-to-graph passes that belong to no family.
#pragma once

#include "graph/transform.hpp"
#include "step/step.hpp"

namespace warpfuse {

/// Brings spellings to one form: commuting operands in one order, and a stack's sum as a chain.
Nodes normalize(const Nodes& outputs, const Signature& signature, const Gpu& gpu);

/// Merges equal nodes and all draws, drops casts that undo each other, finds sums of exponentials,
/// and settles scatters.
Nodes simplify(const Nodes& outputs, const Signature& signature, const Gpu& gpu);

/// The same scatter, in terms of those that a kernel can do whatever the order of its threads:
/// writes to distinct places, and atomic updates of 32 or 64 bits.
NodePtr settle_scatter(const NodePtr& scatter, bool deterministic);

/// The loop, whose step makes for itself the operands that cost less to make than to read: views,
/// and cheap maps of numbers, positions and smaller arrays.
NodePtr with_fewer_operands(const Node& loop);

/// In a loop's step, `roll(a * b)` as `roll(a) * roll(b)`, and so for `pad`. A stencil's gradient
/// has those, and a stencil kernel shifts only what lies in memory.
Nodes with_shifts_inside(const Nodes& outputs);

/// The nodes that may take their operation's fast spelling. `order` is topological.
NodeSet approximate_nodes(const Nodes& order, const NodeSet& outputs, const NodeSet& rounded);

/// Fuses `a * b + c` and `a / (1 + exp(b))`, and divides by a split reciprocal, where that changes
/// no answer.
Nodes contract(const Nodes& outputs, const Signature& signature, const Gpu& gpu);

/// Stores a long sum's total every few terms, so that the terms need not all be in memory at once.
Nodes accumulate(const Nodes& outputs, const Signature& signature, const Gpu& gpu);

}  // namespace warpfuse
