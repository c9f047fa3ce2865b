// Where a call runs, and what it needs there besides a plan.
#pragma once

#include "graph/node.hpp"
#include "warpfuse/program.hpp"

namespace warpfuse {

/// `call.location()`, or else the default one.
Location location_of(const Call& call);

/// Aligned memory for work queued on `options.stream`, from the caller's allocator if there is one.
std::shared_ptr<void> allocate(std::size_t bytes, Location location, const Options& options);

/// Runs a call on CPU arrays, already checked, with the reference evaluator.
void evaluate_on_host(const Graph& graph, const Call& call, Keeper* keeper = nullptr);

}  // namespace warpfuse
