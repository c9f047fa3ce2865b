// The steps of opaque nodes.
#pragma once

#include "plan/workspace.hpp"

namespace warpfuse {

/// Where an opaque node's operands and results lie: row-major, aligned, and none on another.
struct OpaqueArrays {
  std::vector<Address> operands;
  std::vector<Address> results;
};

/// What its steps need to know of the plan around them.
struct OuterPlan {
  const Slots& slots;
  const Gpu& gpu;
  bool deterministic = false;
  Workspace& workspace;
};

std::vector<Step> opaque_steps(const Node& node, const OpaqueArrays& arrays,
                               const OuterPlan& outer);

}  // namespace warpfuse
