// From a plan to its Report.
#pragma once

#include <span>

#include "device/device.hpp"
#include "runtime/loaded_plan.hpp"
#include "step/step.hpp"
#include "warpfuse/program.hpp"
#include "warpfuse/tensor.hpp"

namespace warpfuse {

/// Plans of one call for several GPUs, each with its architecture.
using TargetPlans = std::vector<std::pair<Plan, std::string>>;

/// Compiles each distinct source of a group once, for the architecture of one plan that has it.
/// Starts no CUDA.
void compile_for(std::span<const TargetPlans> groups);

/// Compiles the plan, and predicts its times. Starts no CUDA, and reads none of the call's arrays.
Report predict(const Plan& plan, const Gpu& gpu, const Call& call);

/// The same with times that were measured on `device`, where the call's arrays lie.
Report report_times(const Plan& plan, const Gpu& gpu, const Call& call, Device& device,
                    std::span<const StepRun> runs);

/// The GPU at `location`, with measured ceilings. The first call for it takes some hundreds of
/// megabytes from `options.allocator`, and waits for `options.stream`.
Gpu as_measured(Location location, const Options& options = {});

/// With measured ceilings if there are any yet, and otherwise with estimates. Runs nothing.
Gpu as_known(const Device& device);

}  // namespace warpfuse
