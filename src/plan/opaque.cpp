#include "plan/opaque.hpp"

#include "plan/loop.hpp"

namespace warpfuse {

std::vector<Step> opaque_steps(const Node& node, const OpaqueArrays& arrays,
                               const OuterPlan& outer) {
  return loop_steps(*node.as<kind::Loop>(), arrays, outer);
}

}  // namespace warpfuse
