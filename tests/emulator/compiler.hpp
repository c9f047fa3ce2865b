// Compiles a kernel's source with the host compiler, through a cache on disk.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "emulator/device/machine.hpp"
#include "kernels/headers.hpp"
#include "step/step.hpp"

namespace warpfuse::emulator {

/// The files in device/, embedded at build time.
std::span<const DeviceHeader> host_headers();

struct HostKernel {
  const Entry* entry;  // stays loaded for good
  std::filesystem::path source;

  /// A line for each of these return addresses that lies in the kernel: "  at pack.cuh:98".
  std::string describe(std::span<void* const> stack) const;
};

/// Any thread or process may compile at any time. `flags` follow the usual ones.
class Compiler {
 public:
  Compiler(const std::filesystem::path& cache, const std::string& flags);
  HostKernel compile(const KernelCall& call) const;

 private:
  std::string command_;
  std::filesystem::path folder_;  // of one command and one set of headers
};

}  // namespace warpfuse::emulator
