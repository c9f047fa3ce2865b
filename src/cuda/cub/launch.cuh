// What the scans and the sorts share.
#pragma once

#include "cuda/cub/kernels.hpp"

#define WARPFUSE_TRY(call) \
  if (const cudaError_t error = (call); error != cudaSuccess) return error

namespace warpfuse::cuda {

constexpr int block_threads = 128;

__device__ inline std::int64_t thread_number() {
  return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

/// Starts at least `threads` threads, in blocks of `Block`.
template <int Block = block_threads, class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), std::int64_t threads, cudaStream_t stream,
                   Arguments... arguments) {
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>((threads + Block - 1) / Block),
                                  .blockDim = Block,
                                  .stream = stream};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

/// The scratch that an array takes, if the next is to be aligned too.
template <class T>
std::size_t room_for(std::int64_t count) {
  return (count * sizeof(T) + 255) / 256 * 256;
}

}  // namespace warpfuse::cuda
