// A loop's step is planned as a function of its own, whose launches are then given the addresses
// of one pass after another.
#pragma once

#include "kernels/family.hpp"

namespace warpfuse {

/// The loop, whose step makes for itself the operands that cost less to make than to read: views,
/// and cheap maps of numbers, positions and smaller arrays.
NodePtr with_fewer_operands(const Node& loop);

Step loop_step(const Task& task, Families families);

}  // namespace warpfuse
