// The reduce family: bodies with reduced axes.
#pragma once

#include "kernels/family.hpp"
#include "lower/source.hpp"

namespace warpfuse {

/// Merges `count` arrays of partial totals, each with one for every row, and finishes the rows.
Step merging_step(const Body& body, Address partials, std::int64_t count);

/// Whether a row of this space, in memory order, can stay on chip from one pass to the next.
bool keeps_rows(const Broadcast& space, int bytes_per_point, const Gpu& gpu);
/// Takes a variance in one pass, and a row that lies in short pieces in two stages.
Nodes restate_reductions(const Nodes& outputs, const Signature& signature, const Gpu& gpu);

/// Each takes up to 16 registers of every thread.
constexpr int max_partial_sums = 3;

/// Its Kernel is [teams, columns], which add up to the sums down its operand's columns.
struct PartialSums {
  bool operator==(const PartialSums&) const = default;
};
inline bool sums_columns(const Node* node) { return config_of<PartialSums>(*node) != nullptr; }

/// Puts one under each sum down the columns of an array whose rows are reduced too.
Nodes share_column_sums(const Nodes& outputs, const Signature& signature, const Gpu& gpu);

/// For a body that has `column_sums`.
Step rows_and_columns_step(const Body& body, const Gpu& gpu);

// The parts of a kernel's source that work on whole rows.

constexpr int merge_barrier_bytes = 128;  // one barrier for each pass

/// Roughly the instructions of all passes at one point, when these values are kept between them.
int work_in_passes(const Body& body, const Staging& values = {});

/// The costly values that one pass computes and a later one needs, as a soft cap's are. Those that
/// save most come first.
Staging values_to_keep(const Body& body, const Packing& packing, int most_bytes);

/// Adds the loads that at least `least_passes` need, to be kept in shared memory too.
Staging with_loads(const Body& body, const Packing& packing, Staging values, int least_passes,
                   int most_bytes = 1 << 20);

/// No less than the size of any pass's running totals, for one row.
int totals_bytes_per_row(const Body& body);

/// Adds `Row`, `enter`, and the totals of each pass.
void print_rows(Source& source);
/// Adds `fetch`, and the functions of each pass, whose `apply` takes these parameters last.
void print_passes(Source& source, std::string_view more_parameters = "");
void print_finishes(Source& source);

}  // namespace warpfuse
