// Matrix products by cuBLASLt.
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
  Device::LibraryCall load(const MatmulCall& call);

 private:
  CUcontext context_;
  std::mutex creating_;
  cublasLtContext* handle_ = nullptr;
};

}  // namespace warpfuse::cuda
