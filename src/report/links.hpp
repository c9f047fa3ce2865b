#pragma once

#include <optional>

#include "step/step.hpp"

namespace warpfuse {

/// Fills in a collective's row, as `place_on_roofline` does for other steps.
void place_on_links(StepReport& row, const Step& step, const Gpu& gpu,
                    std::optional<double> seconds);

}  // namespace warpfuse
