// Where compiled kernels are kept.
#pragma once

#include <cstdint>
#include <string>

namespace warpfuse {

/// The kernel cache on disk.
struct CacheInfo {
  std::string folder;  // empty if the environment names none
  std::int64_t entries = 0;
  std::int64_t bytes = 0;
  std::int64_t limit_bytes = 0;  // zero if the cache is off
};
CacheInfo cache_info();

/// Removes the cache's entries from disk, and no other file. Returns how many. Throws if one
/// cannot be removed.
std::int64_t clear_cache();

}  // namespace warpfuse
