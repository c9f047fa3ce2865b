// Stencils: maps that read an array at several places near each point.
#pragma once

#include <optional>

#include "lower/body.hpp"

namespace warpfuse {

/// A quick test of a body with no windows, which most maps fail.
bool may_be_stencil(const Body& plain);

/// None if the plain map kernel suits the body better. If the body turns input 0 into a result of
/// the same shape, the step may apply it up to `time_steps` times.
std::optional<Step> stencil_step(const Body& body, int time_steps, const Gpu& gpu);

}  // namespace warpfuse
