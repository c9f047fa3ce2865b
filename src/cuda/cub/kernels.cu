// One translation unit, since nvcc parses CUB again for each unit and architecture.
#include "cuda/cub/scan.cuh"
#include "cuda/cub/sort.cuh"

namespace warpfuse::cuda {

cudaError_t scratch_needed(const RowScan& job, std::size_t& bytes) {
  return with_element_type(job,
                           [&](auto zero) { return scan_scratch<decltype(zero)>(job, bytes); });
}

cudaError_t queue(const RowScan& job, const RowArrays& arrays, cudaStream_t stream) {
  return with_element_type(job,
                           [&](auto zero) { return scan<decltype(zero)>(job, arrays, stream); });
}

cudaError_t scratch_needed(const RowSort& job, std::size_t& bytes) {
  return job.bytes == 8 ? sort_scratch<std::uint64_t>(job, bytes)
                        : sort_scratch<std::uint32_t>(job, bytes);
}

cudaError_t queue(const RowSort& job, const RowArrays& arrays, cudaStream_t stream) {
  return job.bytes == 8 ? sort<std::uint64_t>(job, arrays, stream)
                        : sort<std::uint32_t>(job, arrays, stream);
}

cudaError_t any_kernel(cudaFunction_t& function) {
  return cudaGetFuncBySymbol(&function, reinterpret_cast<const void*>(find_rows));
}

}  // namespace warpfuse::cuda
