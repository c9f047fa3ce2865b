#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "cuda/compiler.hpp"
#include "process/lifetime.hpp"
#include "warpfuse/kernels.hpp"

namespace warpfuse::cuda {

/// Compiled kernels in a folder that any number of threads and processes share. Whatever goes
/// wrong with the folder or an entry is just a miss.
class DiskCache {
 public:
  struct Settings {
    std::filesystem::path folder;  // empty for no cache
    std::int64_t max_bytes = std::int64_t{256} << 20;

    /// WARPFUSE_CACHE_DIR, or else the user's cache folder; and WARPFUSE_CACHE_BYTES.
    static Settings from_environment();
  };

  explicit DiskCache(Settings settings) : settings_(std::move(settings)) {}

  std::optional<Cubin> read(const std::string& key) const;
  void write(const std::string& key, const Cubin& cubin);

  CacheInfo info() const;
  /// Returns how many entries it removed. Throws if one cannot be.
  std::int64_t clear() const;

 private:
  bool enabled() const { return !settings_.folder.empty() && settings_.max_bytes > 0; }
  /// Removes the least recently used entries if there are too many. Returns the bytes left.
  std::int64_t trim() const;

  Settings settings_;
  Mutex mutex_;
  std::int64_t bytes_until_trim_ = 0;
};

}  // namespace warpfuse::cuda
