#pragma once

#include <sys/types.h>

#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "cuda/compiler.hpp"
#include "cuda/disk_cache.hpp"
#include "cuda/kernel_folder.hpp"
#include "process/lifetime.hpp"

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
    pid_t filler = 0;  // the process of the thread that is on it, which a forked child lacks
    std::optional<Cubin> cubin;
  };
  struct Job {
    Entry* entry;
    const std::string* key;
    KernelSource source;
  };
  /// Whether it is this thread's turn to fill the entry. Waits while another is on it.
  bool claim(Entry& entry);
  /// Ends that turn. False if the entry was filled already.
  bool keep(Entry& entry, std::optional<Cubin> cubin);
  void fill(const Job& job);
  void fill_from(const KernelFolder& folder, const Job& job);

  DiskCache disk_;
  Mutex mutex_;  // guards what follows
  std::optional<KernelFolder> folder_;
  std::unordered_map<std::string, Entry> entries_;
};

/// The one that calls use, set up from the environment on first use.
KernelCache& kernel_cache();

}  // namespace warpfuse::cuda
