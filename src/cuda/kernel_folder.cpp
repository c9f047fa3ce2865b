#include "cuda/kernel_folder.hpp"

#include <fmt/ranges.h>

#include <charconv>
#include <map>
#include <string_view>
#include <vector>

#include "cuda/kernel_file.hpp"
#include "support.hpp"

namespace warpfuse::cuda {
namespace {

namespace fs = std::filesystem;

/// Not the cache's, so nothing is evicted even if the two share a folder.
constexpr std::string_view kept_extension = ".kernel";

/// The folder's format is in a file of its own, since a later one may name the others otherwise.
constexpr std::string_view format_file = "warpfuse-format.txt";
constexpr std::string_view format_prefix = "warpfuse kernel folder ";

/// Zero if the text names none.
int format_in(std::string_view text) {
  const std::size_t start = text.find(format_prefix);
  if (start == std::string_view::npos) return 0;
  text.remove_prefix(start + format_prefix.size());
  int format = 0;
  std::from_chars(std::to_address(text.begin()), std::to_address(text.end()), format);
  return format;
}

std::string_view architecture_in(std::string_view key) { return key.substr(0, key.find(' ')); }

/// The kernel's name, from the source's last line.
std::string_view entry_in(std::string_view key) {
  const std::size_t start = key.rfind("warpfuse_");
  if (start == std::string_view::npos) return "kernel";
  return key.substr(start, key.find(',', start) - start);
}

/// Whether anything has this name. Throws if that cannot be told.
bool is_present(const fs::path& path) {
  std::error_code error;
  const bool present = fs::exists(path, error);
  if (error) fail("cannot read {}: {}", path.string(), error.message());
  return present;
}

}  // namespace

KernelFolder::KernelFolder(const std::string& path, Mode mode) : mode_(mode) {
  std::error_code error;
  path_ = fs::absolute(path, error);
  if (error || path.find('\0') != std::string::npos) fail("{:?} is no name for a folder", path);
}

std::optional<KernelFolder> KernelFolder::from_environment() {
  const std::string fill = environment("WARPFUSE_FILL_KERNEL_FOLDER");
  const std::string use = environment("WARPFUSE_USE_KERNEL_FOLDER");
  if (fill.empty() && use.empty()) return std::nullopt;
  if (!fill.empty() && !use.empty()) {
    fail("WARPFUSE_FILL_KERNEL_FOLDER and WARPFUSE_USE_KERNEL_FOLDER are both set: unset one");
  }
  return use.empty() ? KernelFolder(fill, Mode::fill) : KernelFolder(use, Mode::use);
}

void KernelFolder::open() const {
  const fs::path file = path_ / format_file;
  if (!is_present(file)) {
    if (mode_ == Mode::use) {
      fail(
          "{} is not a kernel folder: {}. Fill one with fill_kernel_folder and precompile, "
          "or with WARPFUSE_FILL_KERNEL_FOLDER. A run on CPU arrays fills it only for the targets "
          "in WARPFUSE_ALSO_COMPILE",
          path_.string(),
          is_present(path_) ? fmt::format("it has no {}", format_file) : "it does not exist");
    }
    return write_file(file, fmt::format("{}{}\n", format_prefix, kernel_format));
  }
  const int format = format_in(read_file(file).value_or(""));
  if (format < 1) {
    fail("{} is damaged or cannot be read: copy the kernel folder again, or fill a new one",
         file.string());
  }
  if (format > kernel_format) {
    fail(
        "the kernel folder {} has format {}, and Warpfuse {} reads up to format {}: upgrade "
        "Warpfuse, or fill a new folder with this release",
        path_.string(), format, WARPFUSE_VERSION, kernel_format);
  }
}

Cubin KernelFolder::read(const std::string& key, std::span<const std::string> operations) const {
  const fs::path path = path_of(key);
  if (!is_present(path)) fail_missing(key, operations);
  std::optional<KernelFile> file = KernelFile::read(path);
  if (!file || file->key != key) {
    fail("the kernel {} is damaged or cannot be read: copy the folder again, or fill it again",
         path.string());
  }
  return std::move(file->cubin);
}

void KernelFolder::add(const std::string& key, const Cubin& cubin) const {
  const fs::path path = path_of(key);
  if (const auto file = KernelFile::read(path); file && file->key == key) return;
  write_file(path, KernelFile{key, cubin}.encode());
}

fs::path KernelFolder::path_of(const std::string& key) const {
  return path_ / fmt::format("{}{}", stable_hash(key), kept_extension);
}

void KernelFolder::fail_missing(const std::string& key,
                                std::span<const std::string> operations) const {
  std::map<std::string, int> counts;
  std::error_code error;
  for (fs::directory_iterator name(path_, error), end; name != end; name.increment(error)) {
    if (name->path().extension() != kept_extension) continue;
    if (const auto file = KernelFile::read(name->path())) {
      ++counts[fmt::format("for {} from Warpfuse {}", architecture_in(file->key), file->release)];
    }
  }
  std::vector<std::string> held;
  held.reserve(counts.size());
  for (const auto& [origin, count] : counts) held.push_back(fmt::format("{} {}", count, origin));
  if (held.empty()) held.emplace_back("none");
  fail(
      "the kernel folder {} lacks a kernel that this call needs: {} for {} from Warpfuse {}, which "
      "computes [{:.200}], in "
      "the file {}. It holds {}. To add it, call fill_kernel_folder with this build of Warpfuse, "
      "and precompile the same call (shapes, types, strides, alignment, out= and options) for the "
      "same model of GPU; or run the program once on this GPU with WARPFUSE_FILL_KERNEL_FOLDER",
      path_.string(), entry_in(key), architecture_in(key), WARPFUSE_VERSION,
      fmt::to_string(fmt::join(operations, ", ")), path_of(key).filename().string(),
      fmt::join(held, ", "));
}

}  // namespace warpfuse::cuda
