// One compiled kernel as a file, in the cache and in kernel folders alike.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "cuda/compiler.hpp"

namespace warpfuse::cuda {

/// The version of the layout, which docs/deployment.md describes. Users keep kernel folders, so
/// whoever raises it must still read the earlier ones.
constexpr int kernel_format = 1;

struct KernelFile {
  /// All that went into the machine code, starting with the architecture. Readers compare it, so
  /// two keys with one hash, and so one file name, are only a miss.
  std::string key;
  Cubin cubin;
  std::string release = WARPFUSE_VERSION;  // which wrote it

  std::string encode() const;
  /// Nothing if the file is missing, unreadable or damaged.
  static std::optional<KernelFile> read(const std::filesystem::path& path);
};

/// Nothing if it is no regular file, or cannot be read.
std::optional<std::string> read_file(const std::filesystem::path& path);
/// Makes the folder if need be. A reader sees all of the file or none. Throws with the reason.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace warpfuse::cuda
