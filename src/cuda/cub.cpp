// Scans and sorts by CUB.
#include <bit>
#include <limits>

#include "cuda/cub/kernels.hpp"
#include "cuda/libraries.hpp"
#include "support.hpp"

namespace warpfuse::cuda {
namespace {

void check_runtime(cudaError_t result, std::string_view doing) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // or CUB would report it again after its next launch
  fail("CUDA failed while {}: {} ({})", doing, cudaGetErrorString(result),
       cudaGetErrorName(result));
}

/// The runtime would load each kernel at its first launch, which may wait for the GPU.
void load_every_kernel() {
  constexpr std::string_view doing = "loading CUB's kernels";
  CUfunction any = nullptr;
  check_runtime(any_kernel(any), doing);
  CUmodule module = nullptr;
  check(driver().cuFuncGetModule(&module, any), doing);
  unsigned count = 0;
  check(driver().cuModuleGetFunctionCount(&count, module), doing);
  std::vector<CUfunction> functions(count);
  check(driver().cuModuleEnumerateFunctions(functions.data(), count, module), doing);
  for (CUfunction function : functions) check(driver().cuFuncLoad(function), doing);
}

/// Infinity, where the type has one.
std::uint64_t bits_of_largest_number(DType dtype) {
  switch (dtype) {
    case float8_e4m3fn: return 0x7e;
    case float8_e5m2: return 0x7c;
    case float16: return 0x7c00;
    case bfloat16: return 0x7f80;
    case float32: return std::bit_cast<std::uint32_t>(std::numeric_limits<float>::infinity());
    case float64: return std::bit_cast<std::uint64_t>(std::numeric_limits<double>::infinity());
    default: return 0;
  }
}

template <class Job>
Device::LibraryCall loaded_job(const Job& job, const OpaqueCall& call, CUcontext context) {
  std::size_t needed = 0;
  check_runtime(scratch_needed(job, needed), "asking CUB about its scratch memory");
  const auto bytes = static_cast<std::size_t>(call.scratch_bytes);
  if (needed > bytes) {
    fail("CUB wants {} bytes of scratch memory for {} rows of {}, and the plan has {}", needed,
         job.rows.count, job.rows.length, bytes);
  }
  return [job, context, bytes, from = call.operands[0].address, to = call.results[0].address,
          scratch = call.scratch](std::span<const std::uint64_t> slots, Stream stream) {
    const ContextScope scope(context);  // the runtime works in whichever context is current
    check_runtime(queue(job, {from.in(slots), to.in(slots), scratch.in(slots), bytes}, stream),
                  "launching a scan or a sort");
  };
}

}  // namespace

Device::LibraryCall Cub::load(const OpaqueCall& call) {
  const ContextScope scope(context_);
  const OutsideCapture outside;
  std::call_once(loading_, load_every_kernel);

  const auto& [shape, dtype] = call.operands[0].spec;
  const Rows rows{element_count(shape) / shape.back(), shape.back()};
  if (const auto* scan = std::get_if<kind::Scan>(&call.kind)) {
    const RowScan job{.rows = rows,
                      .bytes = itemsize(dtype),
                      .is_float = is_float(dtype),
                      .multiplies = scan->reduction == Reduction::prod,
                      .deterministic = call.deterministic};
    return loaded_job(job, call, context_);
  }
  const auto& sort = std::get<kind::Argsort>(call.kind);
  const RowSort job{.rows = rows,
                    .kept = sort.kept,
                    .bytes = itemsize(dtype),
                    .is_signed = dtype != bool_ && dtype != uint8,
                    .largest_number = bits_of_largest_number(dtype),
                    .descending = sort.descending};
  return loaded_job(job, call, context_);
}

}  // namespace warpfuse::cuda
