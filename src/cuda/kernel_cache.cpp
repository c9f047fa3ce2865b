#include "cuda/kernel_cache.hpp"

#include <fmt/ranges.h>
#include <unistd.h>

#include <atomic>
#include <thread>
#include <unordered_set>

#include "cpu/parallel.hpp"
#include "cuda/kernel_file.hpp"
#include "device/globals.hpp"
#include "kernels/headers.hpp"
#include "process/interruption.hpp"
#include "support.hpp"

namespace warpfuse {
namespace cuda {
namespace {

/// Covers all that goes into a cubin but NVRTC's version: asking for that would load NVRTC, which
/// takes longer than the rest of a first call from a warm cache.
std::string key_of(const KernelSource& source) {
  const Indivisible first_use;
  static const auto& headers = *new std::string([] {
    std::string all;
    for (const DeviceHeader& header : device_headers()) all.append(header.name).append(header.text);
    return stable_hash(all);
  }());
  return fmt::format("{} {} headers={}\n{}", source.architecture, fmt::join(compiler_flags(), " "),
                     headers, source.text);
}

void in_parallel(std::size_t count, const std::function<void(std::size_t)>& job) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&](std::int64_t /*begin*/, std::int64_t /*end*/) {
    for (std::size_t i = next++; i < count; i = next++) job(i);
  };
  // A thread that is ending the process is the only one that may still compile.
  cpu::parallel_for(is_exiting() ? 1 : static_cast<std::int64_t>(count), 1 << 30, work);
}

}  // namespace

bool KernelCache::claim(Entry& entry) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    check_interruption();
    const std::scoped_lock lock(mutex_);
    if (entry.cubin) return false;
    if (std::exchange(entry.filler, getpid()) != getpid()) return true;
  }
}

bool KernelCache::keep(Entry& entry, std::optional<Cubin> cubin) {
  const std::scoped_lock lock(mutex_);
  entry.filler = 0;
  if (entry.cubin) return false;
  entry.cubin = std::move(cubin);
  return true;
}

void KernelCache::fill(const Job& job) {
  const auto& [entry, key, source] = job;
  if (!claim(*entry)) return;
  try {
    // An older compiler's work is replaced, but only if the newer one is loaded anyway.
    if (auto stored = disk_.read(*key);
        stored && stored->facts.compiler_version >= loaded_compiler_version()) {
      keep(*entry, std::move(stored));
      ++globals().disk_hits;
      return;
    }
    Cubin cubin = compile(source);
    ++globals().compiles;
    disk_.write(*key, cubin);
    keep(*entry, std::move(cubin));
  } catch (...) {
    keep(*entry, std::nullopt);
    throw;
  }
}

// It reads even what memory has, so that whether a call misses does not depend on earlier ones.
void KernelCache::fill_from(const KernelFolder& folder, const Job& job) {
  if (keep(*job.entry, folder.read(*job.key, job.source.operations))) ++globals().disk_hits;
}

std::vector<const Cubin*> KernelCache::get(std::span<const KernelSource> sources) {
  std::vector<Entry*> entries;
  std::vector<Job> distinct;
  std::vector<Job> unready;
  std::unordered_set<Entry*> seen;
  for (const KernelSource& source : sources) {
    std::string text = key_of(source);
    const std::scoped_lock lock(mutex_);
    auto& [key, entry] = *entries_.try_emplace(std::move(text)).first;
    entries.push_back(&entry);
    if (!seen.insert(&entry).second) continue;
    distinct.push_back({&entry, &key, source});
    if (!entry.cubin) unready.push_back(distinct.back());
  }

  const std::optional<KernelFolder> folder = [&] {
    const std::scoped_lock lock(mutex_);
    return folder_;
  }();
  if (folder) folder->open();
  if (folder && folder->mode() == KernelFolder::Mode::use) {
    for (const Job& job : distinct) fill_from(*folder, job);
  } else {
    in_parallel(unready.size(), [&](std::size_t i) { fill(unready[i]); });
  }
  if (folder && folder->mode() == KernelFolder::Mode::fill) {
    for (const Job& job : distinct) folder->add(*job.key, *job.entry->cubin);
  }

  std::vector<const Cubin*> cubins;
  cubins.reserve(entries.size());
  for (const Entry* entry : entries) cubins.push_back(&*entry->cubin);
  return cubins;
}

void KernelCache::set_folder(std::optional<KernelFolder> folder) {
  if (folder) folder->open();
  const std::scoped_lock lock(mutex_);
  folder_ = std::move(folder);
}

KernelCache& kernel_cache() {
  const Indivisible first_use;
  static auto& cache =
      *new KernelCache(DiskCache::Settings::from_environment(), KernelFolder::from_environment());
  return cache;
}

}  // namespace cuda

CacheInfo cache_info() { return cuda::kernel_cache().disk().info(); }
std::int64_t clear_cache() { return cuda::kernel_cache().disk().clear(); }

void fill_kernel_folder(const std::string& folder) {
  cuda::kernel_cache().set_folder(cuda::KernelFolder(folder, cuda::KernelFolder::Mode::fill));
}
void use_kernel_folder(const std::string& folder) {
  cuda::kernel_cache().set_folder(cuda::KernelFolder(folder, cuda::KernelFolder::Mode::use));
}
void close_kernel_folder() { cuda::kernel_cache().set_folder(std::nullopt); }

}  // namespace warpfuse
