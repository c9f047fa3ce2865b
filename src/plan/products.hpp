// Restates the products that neither a kernel nor the library takes as they are traced.
#pragma once

#include "plan/plan.hpp"

namespace warpfuse {

std::vector<NodePtr> rewrite_products(const std::vector<NodePtr>& outputs,
                                      const Signature& signature, const Gpu& gpu);

}  // namespace warpfuse
