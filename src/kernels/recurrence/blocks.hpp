#pragma once

#include "kernels/family.hpp"

namespace warpfuse {

/// The arranged bodies in which a thread takes every step of the task's loop by itself: one for
/// each way to cut the state into blocks that need nothing of one another. Their last axis is the
/// steps.
std::vector<Body> recurrence_bodies(const Task& task);

}  // namespace warpfuse
