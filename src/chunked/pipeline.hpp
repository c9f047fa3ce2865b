// Runs a schedule. Each chunk passes five stages, which work on different chunks at once:
//
//   array ─pack→ pinned ─upload→ device ─compute→ device ─download→ pinned ─unpack→ array
//        threads        a stream        a stream          a stream         threads
#pragma once

#include "chunked/schedule.hpp"
#include "runtime/loaded_plan.hpp"
#include "warpfuse/chunked.hpp"

namespace warpfuse::chunks {

/// A chunk's results reach the caller's arrays only once so many later chunks have been read.
constexpr int chunks_read_ahead = chunks_in_flight - 2;

/// `plans` has one for each routine, or none where the reference evaluator runs. The call's arrays
/// lie on the host. Whatever it throws, no work is left running.
void run_pipeline(const Schedule& schedule, std::span<const LoadedPlan> plans, Location location,
                  const Call& call, const Progress& progress);

/// Throws if an output shares bytes with another of the call's arrays through two mappings of one
/// file, or of one piece of shared memory. Their addresses do not show that.
void refuse_second_mappings(const Call& call);

}  // namespace warpfuse::chunks
