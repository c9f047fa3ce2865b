// What nvcc builds ahead of time. Every function works in the current context.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "graph/row_methods.hpp"

namespace warpfuse::cuda {

/// Running sums or products of elements of 4 or 8 bytes.
struct RowScan {
  Rows rows;
  int bytes = 4;
  bool is_float = false;
  bool multiplies = false;
  bool deterministic = false;
};

/// The int32 positions of the first `kept` keys of each row, in a stable order.
struct RowSort {
  Rows rows;
  std::int64_t kept = 0;
  int bytes = 4;  // of a key
  bool is_signed = false;
  std::uint64_t largest_number = 0;  // a float's bits, above which lie its NaNs; 0 for integers
  bool descending = false;
};

struct RowArrays {
  const void* in = nullptr;
  void* out = nullptr;
  std::byte* scratch = nullptr;  // aligned to 256 bytes
  std::size_t scratch_bytes = 0;
};

cudaError_t scratch_needed(const RowScan& job, std::size_t& bytes);
cudaError_t scratch_needed(const RowSort& job, std::size_t& bytes);

cudaError_t queue(const RowScan& job, const RowArrays& arrays, cudaStream_t stream);
cudaError_t queue(const RowSort& job, const RowArrays& arrays, cudaStream_t stream);

/// One of the kernels, by which to find the module that holds them all.
cudaError_t any_kernel(cudaFunction_t& function);

}  // namespace warpfuse::cuda
