#include "cuda/kernel_cache.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <unordered_set>

#include "kernels/headers.hpp"
#include "runtime/globals.hpp"
#include "support.hpp"

namespace warpfuse {
namespace cuda {
namespace {

/// Covers all that goes into a cubin but NVRTC's version: asking for that would load NVRTC, which
/// takes longer than the rest of a first call from a warm cache.
std::string key_of(const KernelSource& source) {
  static const std::size_t headers = [] {
    std::string all;
    for (const DeviceHeader& header : device_headers()) all.append(header.name).append(header.text);
    return std::hash<std::string>()(all);
  }();
  return fmt::format("{} {} headers={:016x}\n{}", source.architecture,
                     fmt::join(compiler_flags(), " "), headers, source.text);
}

/// The threads end with the call, so none is missing after a fork.
void in_parallel(std::size_t count, const std::function<void(std::size_t)>& job) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < count; i = next++) job(i);
  };
  std::vector<std::future<void>> helpers;
  const std::size_t threads = std::min<std::size_t>(count, std::thread::hardware_concurrency());
  for (std::size_t i = 1; i < threads; ++i) helpers.push_back(std::async(work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace

void KernelCache::fill(Entry& entry, const std::string& key, const KernelSource& source) {
  const std::scoped_lock lock(entry.filling);
  if (entry.cubin) return;
  // An older compiler's work is replaced, but only if the newer one is loaded anyway.
  if (auto stored = disk_.read(key);
      stored && stored->facts.compiler_version >= loaded_compiler_version()) {
    entry.cubin = std::move(stored);
    ++globals().disk_hits;
    return;
  }
  entry.cubin = compile(source);
  ++globals().compiles;
  disk_.write(key, *entry.cubin);
}

std::vector<const Cubin*> KernelCache::get(std::span<const KernelSource> sources) {
  struct Job {
    Entry* entry;
    std::string key;
    KernelSource source;
  };
  std::vector<Job> jobs;
  std::vector<Entry*> entries;
  std::unordered_set<Entry*> seen;
  for (const KernelSource& source : sources) {
    std::string key = key_of(source);
    const std::scoped_lock lock(mutex_);
    Entry* entry = entries.emplace_back(&entries_[key]);
    const std::unique_lock idle(entry->filling, std::try_to_lock);
    const bool ready = idle && entry->cubin;
    if (!ready && seen.insert(entry).second) jobs.push_back({entry, std::move(key), source});
  }
  in_parallel(jobs.size(),
              [&](std::size_t i) { fill(*jobs[i].entry, jobs[i].key, jobs[i].source); });

  std::vector<const Cubin*> cubins;
  cubins.reserve(entries.size());
  for (const Entry* entry : entries) cubins.push_back(&*entry->cubin);
  return cubins;
}

KernelCache& kernel_cache() {
  static auto& cache = *new KernelCache(DiskCache::Settings::from_environment());
  return cache;
}

}  // namespace cuda

CacheInfo cache_info() { return cuda::kernel_cache().disk().info(); }
std::int64_t clear_cache() { return cuda::kernel_cache().disk().clear(); }

}  // namespace warpfuse
