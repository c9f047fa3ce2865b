// Where fast instructions may stand in for exact ones.
//
// They differ in the last bits of a float32, which rounding to a narrow float hides. But after a
// cancellation those bits are all that is left: with a fast division, `1 - a / a` may be negative.
// So arithmetic is fast only where its relative error stays small all the way to the rounding. A
// function such as `exp` has no exact float32 result to keep, and need only agree with itself.
#pragma once

#include "graph/rounding.hpp"
#include "step/step.hpp"

namespace warpfuse {

/// The nodes that may take their operation's fast spelling. `order` is topological.
NodeSet approximate_nodes(const std::vector<NodePtr>& order, const NodeSet& outputs,
                          const NodeSet& rounded);

/// Fuses `a * b + c` and `a / (1 + exp(b))`, and divides by a split reciprocal, where that changes
/// no answer.
std::vector<NodePtr> contract(const std::vector<NodePtr>& outputs, const Signature& signature,
                              const Gpu& gpu);

}  // namespace warpfuse
