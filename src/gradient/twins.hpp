// A long loop's gradient runs that loop again for its checkpoints. Where the values are still ours
// to change, as in `grad`, one loop makes both.
#pragma once

#include "graph/transform.hpp"

namespace warpfuse {

/// A loop that does the work of two.
struct LoopTwin {
  NodePtr loop;                                          // of the forward pass
  Nodes results;                                         // in place of that one's
  std::vector<std::pair<NodePtr, NodePtr>> checkpoints;  // the gradient's own, and the twin's
};
using LoopTwins = std::vector<LoopTwin>;

/// `roots` with the twins' work. The first `gradients` of them are surely used.
Nodes with_twins(const Nodes& roots, std::size_t gradients, const LoopTwins& twins,
                 const NodeSet& variables);

}  // namespace warpfuse
