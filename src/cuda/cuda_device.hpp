// The real GPUs.
#pragma once

#include <cuda.h>

#include <vector>

#include "runtime/device.hpp"

namespace warpfuse::cuda {

/// Starts CUDA and this GPU on first use. Throws if there is no such GPU.
Device& device(int index);
CUcontext context_of(int index);

/// Those that `device` has started. Starts nothing.
std::vector<Device*> started_devices();

}  // namespace warpfuse::cuda
