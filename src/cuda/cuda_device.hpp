// The real GPUs.
#pragma once

#include <vector>

#include "cuda/driver.hpp"
#include "device/device.hpp"

namespace warpfuse::cuda {

/// In this thread's current context if that is on this GPU, and else in the GPU's primary one.
/// Starts CUDA and the GPU on first use. Throws if there is no such GPU.
Device& device(int index);
CUcontext context_of(int index);

/// Those that `device` has started, in primary contexts and the current one: any other may have
/// been destroyed. Starts nothing.
std::vector<Device*> started_devices();

/// What the planner is told of a whole GPU. This needs no context.
Gpu describe_gpu(CUdevice device);
/// As much of it as the current context can use.
Gpu within_context(Gpu gpu);

bool is_green_context_current();

}  // namespace warpfuse::cuda
