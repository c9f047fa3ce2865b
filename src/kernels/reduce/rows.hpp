// The parts of a reduce kernel's source that work on whole rows.
#pragma once

#include "lower/source.hpp"

namespace warpfuse {

constexpr int merge_barrier_bytes = 128;  // one barrier for each pass

/// The loads that at least `least_passes` need, to be kept in shared memory.
Staging loads_to_keep(const Body& body, const Packing& packing, int least_passes);

/// No less than the size of any pass's running totals, for one row.
int totals_bytes_per_row(const Body& body);

/// Adds `Row`, `enter`, and the totals of each pass.
void print_rows(Source& source);
/// Adds `fetch`, and the functions of each pass, whose `apply` takes these parameters last.
void print_passes(Source& source, std::string_view more_parameters = "");
void print_finishes(Source& source);

}  // namespace warpfuse
