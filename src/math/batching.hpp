// What a loop's step makes of its rows alone, made for all steps at once.
#pragma once

#include "graph/transform.hpp"

namespace warpfuse {

/// `stacks` has some nodes' values in `count` steps, along a new first axis. This adds those of all
/// that comes of them in `order`, which is topological. A stack is null if the node's operation has
/// no batched form, or if an operand's stack is null.
void add_stacks(const Nodes& order, std::int64_t count, Replacements& stacks);

}  // namespace warpfuse
