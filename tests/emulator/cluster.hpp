// Runs a launch, one cluster at a time. A block launched with no cluster is a cluster of one.
#pragma once

#include <cstdint>

#include "emulator/device/machine.hpp"
#include "emulator/global_memory.hpp"
#include "step/step.hpp"

namespace warpfuse::emulator {

/// The seed decides the order of blocks and threads. Throws a Violation that names the thread.
void run_clusters(const Entry& entry, const Launch& launch, const void* arguments,
                  const GlobalMemory& global, std::uint32_t seed);

}  // namespace warpfuse::emulator
