#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "cuda/compiler.hpp"
#include "cuda/disk_cache.hpp"

namespace warpfuse::cuda {

/// Source in, machine code out: from memory, or else from disk, or else from NVRTC. Kernels take
/// their lengths as arguments, so there are few of them, and memory keeps them all.
class KernelCache {
 public:
  explicit KernelCache(DiskCache::Settings settings) : disk_(std::move(settings)) {}

  /// Compiles in parallel, and each kernel once however many threads ask for it. The results live
  /// as long as the cache.
  std::vector<const Cubin*> get(std::span<const KernelSource> sources);

  const DiskCache& disk() const { return disk_; }

 private:
  struct Entry {
    std::mutex filling;
    std::optional<Cubin> cubin;
  };
  void fill(Entry& entry, const std::string& key, const KernelSource& source);

  DiskCache disk_;
  std::mutex mutex_;
  std::unordered_map<std::string, Entry> entries_;
};

/// The one that calls use, set up from the environment on first use.
KernelCache& kernel_cache();

}  // namespace warpfuse::cuda
