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

// A kernel folder ships with a program, and nothing in it is ever evicted. A process has at most
// one, for all its threads. Plans that are already loaded do not look at it.

/// From now on, every kernel that `precompile`, `explain` or a new plan needs is also written to
/// `folder`, which is made if need be. A failure to write throws.
void fill_kernel_folder(const std::string& folder);
/// From now on, kernels come from `folder` alone, and NVRTC is not loaded. The folder is only
/// read. A kernel that is missing or damaged throws.
void use_kernel_folder(const std::string& folder);
/// Ends either.
void close_kernel_folder();

}  // namespace warpfuse
