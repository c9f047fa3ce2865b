// Cuts a graph into groups, each of which becomes one kernel or one library call.
#pragma once

#include "kernels/family.hpp"
#include "plan/storage.hpp"

namespace warpfuse {

/// The groups, in an order that can run.
std::vector<Group> make_groups(const Storage& storage, const Gpu& gpu, Families families);

}  // namespace warpfuse
