// What the planner is told of a real GPU.
#pragma once

#include "cuda/driver.hpp"
#include "step/gpu.hpp"

namespace warpfuse::cuda {

/// The whole of it. This needs no context.
Gpu describe_gpu(CUdevice device);
/// As much of it as the current context can use.
Gpu within_context(Gpu gpu);

bool is_green_context_current();

}  // namespace warpfuse::cuda
