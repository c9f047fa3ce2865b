// Chooses the length of the chunks, plans their programs, and lays out the device's memory.
#pragma once

#include <map>

#include "chunked/restate.hpp"
#include "step/step.hpp"
#include "support.hpp"
#include "warpfuse/tensor.hpp"

namespace warpfuse::chunks {

/// One being packed, one going up, one coming down and one being unpacked. At least 2.
constexpr int chunks_in_flight = 4;

/// What a region takes of a buffer that holds several.
inline std::int64_t room_for(const Region& region) {
  return round_up(region.bytes(), workspace_alignment);
}

struct Schedule {
  /// Shared by all the chunks that restate alike.
  struct Routine {
    Graph graph;
    std::vector<Overlap> overlaps;  // totals are updated in place
    Plan plan;                      // empty where the reference evaluator runs
  };
  struct Task {
    std::size_t routine = 0;
    Binding binding;
    std::int64_t upload_bytes = 0;
    std::int64_t download_bytes = 0;
  };

  std::int64_t slices = 0;  // of the first array, in each chunk
  std::vector<Routine> routines;
  std::vector<Task> chunks;
  Task ending;

  // The device's memory holds the resident regions, the workspace, and then a slot for each chunk
  // in flight: what it uploads, and what it downloads. The ending writes over the slots.
  std::map<Region, std::int64_t> resident;  // their offsets
  std::int64_t resident_bytes = 0;
  std::int64_t workspace_bytes = 0;
  std::int64_t upload_bytes = 0;
  std::int64_t download_bytes = 0;
  std::int64_t ending_bytes = 0;
  std::int64_t slots = 0;

  std::int64_t slot_bytes() const { return upload_bytes + download_bytes; }
  std::int64_t device_bytes() const {
    return resident_bytes + workspace_bytes + std::max(slots * slot_bytes(), ending_bytes);
  }
  /// Whether a chunk uploads what it reads there.
  bool streams(const Region& read) const { return !resident.contains(read); }
};

/// With no `gpu`, it is for the reference evaluator. Throws if nothing fits under the cap.
Schedule make_schedule(const Cuts& cuts, std::int64_t memory_cap, const Gpu* gpu,
                       const Options& options);

}  // namespace warpfuse::chunks
