#pragma once

#include <string>
#include <vector>

#include "graph/broadcasts.hpp"

namespace warpfuse {

/// Computes `writes` from `reads`, and all that lies between them in registers. A cheap node may
/// lie in several groups.
struct Group {
  Broadcast space;                  // the points it visits; it reduces over the runs that repeat
  std::vector<const Node*> writes;  // each has an element for every point, or for every row
  NodeSet reads;
  std::vector<const Node*> kernels;  // that lead it: at most two, and the rest is their epilogue
  std::string reason;                // why it ended

  /// The opaque node whose Results it writes, or null.
  const Node* opaque() const {
    return is_opaque_result(*writes[0]) ? writes[0]->operands[0].get() : nullptr;
  }
};

}  // namespace warpfuse
