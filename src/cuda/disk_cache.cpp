#include "cuda/disk_cache.hpp"

#include <algorithm>
#include <charconv>
#include <vector>

#include "cuda/kernel_file.hpp"
#include "support.hpp"

namespace warpfuse::cuda {
namespace {

namespace fs = std::filesystem;

/// Only files with this extension are ever removed, whatever else shares the folder.
constexpr std::string_view extension = ".wfkernel";

std::string file_name(const std::string& key) { return stable_hash(key).append(extension); }

struct CacheFile {
  fs::path path;
  fs::file_time_type used;
  std::int64_t bytes;
};

std::vector<CacheFile> cache_files(const fs::path& folder) {
  std::vector<CacheFile> files;
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; file != end; file.increment(error)) {
    if (file->path().extension() != extension) continue;
    const auto bytes = static_cast<std::int64_t>(file->file_size(error));
    if (error) continue;  // another process removed it
    files.push_back({file->path(), file->last_write_time(error), bytes});
  }
  return files;
}

std::int64_t total_bytes(const std::vector<CacheFile>& files) {
  std::int64_t total = 0;
  for (const CacheFile& file : files) total += file.bytes;
  return total;
}

}  // namespace

DiskCache::Settings DiskCache::Settings::from_environment() {
  Settings settings;
  if (const auto folder = environment("WARPFUSE_CACHE_DIR"); !folder.empty()) {
    std::error_code ignored;
    settings.folder = fs::absolute(folder, ignored);
  } else if (const fs::path caches = environment("XDG_CACHE_HOME"); caches.is_absolute()) {
    settings.folder = caches / "warpfuse";
  } else if (const fs::path home = environment("HOME"); home.is_absolute()) {
    settings.folder = home / ".cache" / "warpfuse";
  }
  if (const auto text = environment("WARPFUSE_CACHE_BYTES"); !text.empty()) {
    const char* last = std::to_address(text.end());
    const auto [end, error] =
        std::from_chars(std::to_address(text.begin()), last, settings.max_bytes);
    if (error != std::errc() || end != last || settings.max_bytes < 0) {
      fail("WARPFUSE_CACHE_BYTES must be a whole number of bytes, not {:?}", text);
    }
  }
  return settings;
}

std::optional<Cubin> DiskCache::read(const std::string& key) const {
  if (!enabled()) return std::nullopt;
  const fs::path path = settings_.folder / file_name(key);
  std::optional<KernelFile> file = KernelFile::read(path);
  if (!file || file->key != key) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);  // `trim` spares the newest
  return std::move(file->cubin);
}

void DiskCache::write(const std::string& key, const Cubin& cubin) {
  if (!enabled()) return;
  const std::string bytes = KernelFile{key, cubin}.encode();
  try {
    write_file(settings_.folder / file_name(key), bytes);
  } catch (const Error&) {
    return;
  }

  // Listing a full folder is slow, so it waits until this process may have filled it, or has
  // written enough that others doing the same could have.
  const std::scoped_lock lock(mutex_);
  bytes_until_trim_ -= std::ssize(bytes);
  if (bytes_until_trim_ < 0) {
    bytes_until_trim_ = std::min(settings_.max_bytes - trim(), settings_.max_bytes / 64);
  }
}

CacheInfo DiskCache::info() const {
  const std::vector<CacheFile> files = cache_files(settings_.folder);
  return {settings_.folder, std::ssize(files), total_bytes(files), settings_.max_bytes};
}

std::int64_t DiskCache::clear() const {
  std::int64_t removed = 0;
  for (const CacheFile& file : cache_files(settings_.folder)) {
    std::error_code error;
    if (fs::remove(file.path, error)) ++removed;
    if (error) fail("cannot remove {}: {}", file.path.string(), error.message());
  }
  return removed;
}

std::int64_t DiskCache::trim() const {
  std::vector<CacheFile> files = cache_files(settings_.folder);
  std::int64_t total = total_bytes(files);
  if (total <= settings_.max_bytes) return total;

  std::ranges::sort(files, {}, &CacheFile::used);
  for (const CacheFile& file : files) {
    if (total <= settings_.max_bytes - settings_.max_bytes / 8) break;
    std::error_code ignored;
    fs::remove(file.path, ignored);
    total -= file.bytes;
  }
  return total;
}

}  // namespace warpfuse::cuda
