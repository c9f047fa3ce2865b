#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "cuda/compiler.hpp"
#include "cuda/disk_cache.hpp"
#include "cuda/kernel_folder.hpp"

namespace warpfuse::cuda {

/// Source in, machine code out: from memory, or else from disk, or else from NVRTC. Kernels take
/// their lengths as arguments, so there are few of them, and memory keeps them all.
/// A kernel folder in use is the only source, and one being filled gets a copy of each.
class KernelCache {
 public:
  explicit KernelCache(DiskCache::Settings settings, std::optional<KernelFolder> folder = {})
      : disk_(std::move(settings)), folder_(std::move(folder)) {}

  /// Compiles in parallel, and each kernel once however many threads ask for it. The results live
  /// as long as the cache.
  std::vector<const Cubin*> get(std::span<const KernelSource> sources);

  const DiskCache& disk() const { return disk_; }
  /// Throws, and changes nothing, if the folder cannot be opened.
  void set_folder(std::optional<KernelFolder> folder);

 private:
  struct Entry {
    std::mutex filling;
    std::optional<Cubin> cubin;
  };
  struct Job {
    Entry* entry;
    const std::string* key;
    KernelSource source;
  };
  void fill(const Job& job);
  static void fill_from(const KernelFolder& folder, const Job& job);

  DiskCache disk_;
  std::mutex mutex_;
  std::optional<KernelFolder> folder_;
  std::unordered_map<std::string, Entry> entries_;
};

/// The one that calls use, set up from the environment on first use.
KernelCache& kernel_cache();

}  // namespace warpfuse::cuda
