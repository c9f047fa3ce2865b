// Stands in for cuBLASLt, with the reference evaluator.
#pragma once

#include <cstdint>
#include <span>

#include "emulator/global_memory.hpp"
#include "step/step.hpp"

namespace warpfuse::emulator {

/// Throws a Violation if the call breaks a promise that MatmulCall makes.
void run_matmul(const MatmulCall& call, std::span<const std::uint64_t> slots,
                const GlobalMemory& global);

}  // namespace warpfuse::emulator
