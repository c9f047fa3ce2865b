// Scans and sorts by CUB.
#pragma once

#include <mutex>

#include "cuda/driver.hpp"
#include "device/device.hpp"

namespace warpfuse::cuda {

/// One GPU's copy of the kernels in cuda/cub, loaded on first use.
class Cub {
 public:
  explicit Cub(CUcontext context) : context_(context) {}

  /// For a Scan or an Argsort. Running the result only launches kernels.
  Device::LibraryCall load(const OpaqueCall& call);

 private:
  CUcontext context_;
  std::once_flag loading_;
};

}  // namespace warpfuse::cuda
