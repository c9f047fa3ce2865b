// From a graph to a plan, as a pure function.
#pragma once

#include "kernels/family.hpp"

namespace warpfuse {

Plan make_plan(const Graph& graph, const Signature& signature, Gpu gpu,
               Families families = all_families());

/// For a task whose opaque node is a Loop.
std::vector<Step> loop_steps(const Task& task);

}  // namespace warpfuse
