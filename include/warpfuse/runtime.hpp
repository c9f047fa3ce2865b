// The state that all functions share.
#pragma once

#include <cstdint>
#include <string>

#include "warpfuse/tensor.hpp"

namespace warpfuse {

/// Waits for all work on every GPU that Warpfuse has used. Throws if an index was out of range in
/// one of this thread's calls.
void synchronize();
/// The same for one stream.
void synchronize(Location location, Stream stream);

/// Counts since the process began.
struct Stats {
  std::int64_t compiles = 0;   // kernels that NVRTC compiled
  std::int64_t disk_hits = 0;  // kernels read from the disk cache
  std::int64_t launches = 0;   // kernels and library calls
};
Stats stats();

/// Restarts the numbers drawn with no seed of their own, on the CPU and on every GPU. Waits for
/// the GPUs in use. Until then, each process draws numbers of its own, and so does a forked child.
void seed(std::int64_t value);

/// Another place to look for NVRTC and cuBLASLt, after the system's own.
void add_library_folder(std::string folder);

}  // namespace warpfuse
