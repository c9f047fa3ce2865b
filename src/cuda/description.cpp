// What the planner is told of a real GPU.
#include <algorithm>
#include <array>
#include <bit>

#include "cuda/cuda_device.hpp"

namespace warpfuse::cuda {
namespace {

/// The most blocks that the current context runs as a cluster, when each needs a whole SM. The
/// driver tells that only of a kernel, so it is given an empty one.
int largest_cluster(const Gpu& gpu) {
  constexpr std::string_view doing = "asking how large a cluster may be";
  constexpr const char* empty_kernel =
      ".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n";
  CUmodule module = nullptr;
  // A driver may lack its PTX compiler, and every plan can do without clusters.
  if (driver().cuModuleLoadData(&module, empty_kernel) != CUDA_SUCCESS) return 1;
  CUfunction function = nullptr;
  check(driver().cuModuleGetFunction(&function, module, "empty"), doing);
  check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    gpu.shared_bytes_per_block),
        doing);
  const CUlaunchConfig config{
      .gridDimX = static_cast<unsigned>(gpu.cluster_limit),
      .gridDimY = 1,
      .gridDimZ = 1,
      .blockDimX = 1024,
      .blockDimY = 1,
      .blockDimZ = 1,
      .sharedMemBytes = static_cast<unsigned>(gpu.shared_bytes_per_block),
  };
  int blocks = 0;
  check(driver().cuOccupancyMaxPotentialClusterSize(&blocks, function, &config), doing);
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(blocks, 1, gpu.cluster_limit)));
}

}  // namespace

Gpu describe_gpu(CUdevice device) {
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, device), "asking about the GPU");
    return value;
  };
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "asking about the GPU");
  std::size_t memory_bytes = 0;
  check(driver().cuDeviceTotalMem(&memory_bytes, device), "asking about the GPU");
  Gpu gpu{
      .name = name.data(),
      .capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .threads_per_sm = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
      .shared_bytes_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
      .memory_bytes = static_cast<std::int64_t>(memory_bytes),
  };
  // The clock is in kHz, the width in bits, and the bus moves data twice in each cycle.
  const double bus_rate = 2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                          attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
  gpu.ceilings = estimate_ceilings(gpu, bus_rate);
  return with_limits_of(gpu, environment("WARPFUSE_LIMITS"));
}

Gpu within_context(Gpu gpu) {
  const bool is_green = is_green_context_current();
  if (is_green) {
    CUdevResource share{};
    check(driver().cuCtxGetDevResource(current_context(), &share, CU_DEV_RESOURCE_TYPE_SM),
          "asking about the green context");
    gpu.sm_count = static_cast<int>(share.sm.smCount);
    gpu.ceilings = estimate_ceilings(gpu, 0);
  }
  // Asking loads the driver's compiler, which takes longer than a first call from a warm cache. No
  // GPU has more than 12 groups of SMs, so with this many, one of them holds the largest cluster.
  const bool is_large = !is_green && gpu.sm_count >= 12 * gpu.cluster_limit;
  if (gpu.max_cluster() > 1 && !is_large) gpu.cluster_limit = largest_cluster(gpu);
  return gpu;
}

bool is_green_context_current() {
  CUgreenCtx green = nullptr;
  check(driver().cuStreamGetGreenCtx(nullptr, &green), "asking about the current context");
  return green != nullptr;
}

}  // namespace warpfuse::cuda
