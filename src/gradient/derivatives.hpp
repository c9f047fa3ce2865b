// What flows back through each kind of node with one result.
#pragma once

#include <map>

#include "gradient/reverse.hpp"

namespace warpfuse {

/// False for an operation that is constant wherever it is continuous.
bool has_derivative(Op op);

/// What operand `i` of a Map gets.
Gradient map_gradient(const NodePtr& map, int i, const Expr& cotangent);

/// The same for any node but a View.
Gradient operand_gradient(const NodePtr& node, int i, const Expr& cotangent);

/// An array that is zero but for `values`, which lie from `start` on along `axis`, if there is one.
struct Slab {
  Expr values;
  int axis = -1;
  std::int64_t start = 0;
};

Slab view_gradient(const Node& node, const Expr& cotangent);

/// An axis of `length`, with arrays that do not overlap at the given starts.
Expr among_zeros(const std::map<std::int64_t, Expr>& slabs, int axis, std::int64_t length);

/// What flows back into the operand of a Scan or a Collective.
Expr opaque_gradient(const Node& node, const Expr& cotangent);

/// And into each of a Loop's. `results` are the nodes that have those cotangents.
std::vector<Gradient> loop_gradients(const NodePtr& loop, const std::map<int, NodePtr>& results,
                                     const ResultCotangents& cotangents,
                                     const std::vector<bool>& wanted, LoopTwins* twins);

}  // namespace warpfuse
