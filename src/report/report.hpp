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

/// Compiles the plan. `runs` were measured on `device`, where the call's arrays lie. With neither,
/// it predicts the times, starts no CUDA, and reads none of those arrays.
Report describe_plan(const Plan& plan, Gpu gpu, const Call& call, Device* device = nullptr,
                     std::span<const StepRun> runs = {});

/// The GPU at `location`, with measured ceilings. The first call for it takes some hundreds of
/// megabytes from `options.allocator`, and waits for `options.stream`.
Gpu as_measured(Location location, const Options& options = {});

/// With measured ceilings if there are any yet, and otherwise with estimates. Runs nothing.
Gpu as_known(const Device& device);

/// The work of a kernel that runs on tensor cores.
struct Tiling {
  std::int64_t tiles = 0;   // none for any other step
  bool uneven = false;      // a mask makes some shorter, so they do not run in step
  bool overstated = false;  // the step's bytes and FLOPs include what a mask may skip
};

/// Completes `row`, which has its counts and its launch. With no `seconds`, it predicts them.
void place_on_roofline(StepReport& row, const Step& step, const Tiling& tiling, const Gpu& gpu,
                       std::optional<double> seconds);

/// Fills in a collective's row, as `place_on_roofline` does for other steps.
void place_on_links(StepReport& row, const Step& step, const Gpu& gpu,
                    std::optional<double> seconds);

}  // namespace warpfuse
