#pragma once

#include "warpfuse/program.hpp"

namespace warpfuse::chunks {

/// Throws if an output shares bytes with another of the call's arrays through two mappings of one
/// file, or of one piece of shared memory. Their addresses do not show that.
void refuse_second_mappings(const Call& call);

}  // namespace warpfuse::chunks
