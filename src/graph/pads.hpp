// `pad`, `roll` and assignment to an interior, as one node each. A chain of Concats has a guarded
// load for every piece, whereas a Pad has one load, or takes its value from a stencil's tile.
#pragma once

#include "graph/node.hpp"

namespace warpfuse {

/// The farthest that `pad` and `roll` become a Pad, and that a stencil's kernel reaches.
constexpr int max_reach = 8;

/// The Pad that a Concat or Scatter amounts to, the array that a Concat only puts together again,
/// or else the node itself.
NodePtr find_pad(const NodePtr& node);

/// A Pad as gathers, for the reference evaluator; or else the node itself.
NodePtr without_pad(const NodePtr& node);

/// The one value that an array has everywhere, if it is a constant or a broadcast; or else null.
NodePtr uniform_source(const NodePtr& node);
bool same_fill(const Node& a, const Node& b);

/// Where an edge that repeats the array finds position p: at `below` + `sign` * p before the start,
/// and at `above` + `sign` * p after the end. For the other edges, that is -1.
struct Rim {
  std::int64_t sign = 0, below = -1, above = -1;

  static Rim of(Edge edge, std::int64_t length);
};

}  // namespace warpfuse
