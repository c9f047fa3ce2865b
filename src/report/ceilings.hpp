// What a real GPU can do, measured once in each process.
#pragma once

#include "device/device.hpp"
#include "warpfuse/tensor.hpp"

namespace warpfuse {

/// The GPU at `location`, with measured ceilings. The first call for it takes some hundreds of
/// megabytes from `options.allocator`, and waits for `options.stream`.
Gpu as_measured(Location location, const Options& options = {});

/// With measured ceilings if there are any yet, and otherwise with estimates. Runs nothing.
Gpu as_known(const Device& device);

}  // namespace warpfuse
