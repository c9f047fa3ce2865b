// The reduce family: bodies with reduced axes.
#pragma once

#include "kernels/family.hpp"

namespace warpfuse {

/// Merges `count` arrays of partial totals, each with one for every row, and finishes the rows.
Step merging_step(const Body& body, Address partials, std::int64_t count);

}  // namespace warpfuse
