#pragma once

#include "lower/body.hpp"

namespace warpfuse {

/// Whether it is this operation, in float32.
bool applies(const Value& value, Op op);

/// For each value, whether it comes of a state.
std::vector<bool> needs_state(const Body& body);

/// Spares instructions in a loop whose records are all narrow floats, which hide the last bits of
/// its float32 states. The step was planned to keep those bits, since launches store the states.
void shorten_arithmetic(Body& body);

}  // namespace warpfuse
