// The little state that the whole process shares.
#pragma once

#include <atomic>
#include <cstdint>

namespace warpfuse {

struct Globals {
  // What `stats` reports.
  std::atomic<std::int64_t> compiles = 0;
  std::atomic<std::int64_t> disk_hits = 0;
  std::atomic<std::int64_t> launches = 0;

  /// What the last `seed` asked for, if there was one.
  std::atomic<bool> is_seeded = false;
  std::atomic<std::int64_t> seeded_random_state = 0;
  /// The reference evaluator's, which advances it atomically.
  std::int64_t host_random_state = 0;
};

Globals& globals();

/// Where a generator starts when it is first used: at the last seed, or else anywhere.
std::int64_t first_random_state();

}  // namespace warpfuse
