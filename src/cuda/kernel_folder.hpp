#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "cuda/compiler.hpp"

namespace warpfuse::cuda {

/// Kernels that ship with a program. Unlike the cache, it never loses one, and whatever goes wrong
/// with it is an error.
class KernelFolder {
 public:
  enum class Mode { fill, use };

  /// Touches no file.
  KernelFolder(const std::string& path, Mode mode);
  /// WARPFUSE_FILL_KERNEL_FOLDER or WARPFUSE_USE_KERNEL_FOLDER, if one is set.
  static std::optional<KernelFolder> from_environment();

  Mode mode() const { return mode_; }
  /// Throws unless this release can read it. One to be filled is made if need be.
  void open() const;
  /// Throws for a kernel that is missing or damaged. A miss names the `operations`.
  Cubin read(const std::string& key, std::span<const std::string> operations) const;
  /// Leaves an intact kernel as it is, and replaces a damaged one.
  void add(const std::string& key, const Cubin& cubin) const;

 private:
  std::filesystem::path path_of(const std::string& key) const;
  [[noreturn]] void fail_missing(const std::string& key,
                                 std::span<const std::string> operations) const;

  std::filesystem::path path_;
  Mode mode_;
};

}  // namespace warpfuse::cuda
