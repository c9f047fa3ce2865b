// Restates the products that neither a kernel nor the library takes as they are traced.
#pragma once

#include "graph/node.hpp"
#include "plan/gpu.hpp"

namespace warpfuse {

std::vector<NodePtr> rewrite_products(const std::vector<NodePtr>& outputs, const Gpu& gpu);

}  // namespace warpfuse
