// The model behind a report: which ceiling bounds a step, how it fills the GPU, and what to blame.
#pragma once

#include <cstdint>
#include <optional>

#include "step/step.hpp"
#include "warpfuse/report.hpp"

namespace warpfuse {

/// The work of a kernel whose blocks stay on their SMs.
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
