// From a plan to its Report.
#pragma once

#include <span>

#include "plan/plan.hpp"
#include "runtime/device.hpp"
#include "runtime/loaded_plan.hpp"
#include "warpfuse/program.hpp"

namespace warpfuse {

/// Plans for each GPU, and compiles all the kernels at once. Starts no CUDA.
void compile_for(std::span<const Gpu* const> gpus, const Graph& graph, const Signature& signature);

/// Compiles the plan, and predicts its times. Starts no CUDA, and reads none of the call's arrays.
Report predict(const Plan& plan, const Gpu& gpu, const Call& call);

/// The same with times that were measured on `device`, where the call's arrays lie.
Report report_times(const Plan& plan, const Gpu& gpu, const Call& call, Device& device,
                    std::span<const StepRun> runs);

}  // namespace warpfuse
