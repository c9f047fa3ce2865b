// The matmul family: one or two products on Hopper's tensor cores, and their epilogue.
#pragma once

#include "kernels/matmul/factors.hpp"
#include "plan/workspace.hpp"

namespace warpfuse {

/// One step; or two if the epilogue reduces. Arranges the body.
std::vector<Step> matmul_steps(Body& body, const Node& product, Factors factors, const Gpu& gpu,
                               Workspace& workspace);

}  // namespace warpfuse
