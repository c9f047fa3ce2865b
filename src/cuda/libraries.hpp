// The steps that NVIDIA's libraries run: matrix products by cuBLASLt, and scans and sorts by CUB.
#pragma once

#include <mutex>

#include "cuda/driver.hpp"
#include "device/device.hpp"

struct cublasLtContext;

namespace warpfuse::cuda {

/// One GPU's cuBLASLt, loaded on first use.
class Cublas {
 public:
  explicit Cublas(CUcontext context) : context_(context) {}

  /// Chooses the algorithm, so that running the result only launches it.
  Device::LibraryCall load(MatmulCall& call);

 private:
  CUcontext context_;
  std::mutex creating_;
  cublasLtContext* handle_ = nullptr;
};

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
