#include "step/gpu.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ranges>

#include "support.hpp"

namespace warpfuse {
namespace {

/// By capability. docs/profiling.md says where the ceilings come from.
const std::array<Gpu, 7>& named_gpus() {
  // Other threads may still plan while the process ends.
  static const auto& gpus = *new std::array<Gpu, 7>{{
      {"a100", 80, 108, 2048, 163 << 10, {2.039e12, 312e12, 19.5e12, 19.5e12, "published"}},
      {"rtx3090", 86, 82, 1536, 99 << 10, {0.936e12, 71e12, 35.6e12, 0.56e12, "published"}},
      {"l40s", 89, 142, 1536, 99 << 10, {0.864e12, 362e12, 91.6e12, 1.4e12, "published"}},
      {"h100", 90, 132, 2048, 227 << 10, {3.0e12, 798e12, 51e12, 55e12, "recorded"}},
      {"h200", 90, 132, 2048, 227 << 10, {4.2e12, 788e12, 51e12, 55e12, "recorded"}},
      {"b200", 100, 148, 2048, 227 << 10, {7.7e12, 2250e12, 75e12, 37e12, "published"}},
      {"rtx5090", 120, 170, 1536, 99 << 10, {1.792e12, 209.5e12, 105e12, 1.64e12, "published"}},
  }};
  return gpus;
}

}  // namespace

std::string Gpu::architecture() const {
  // Hopper's tensor instructions exist only in the "a" variant.
  return fmt::format("sm_{}{}", capability, capability == 90 ? "a" : "");
}

const Gpu& named_gpu(std::string_view name) {
  const auto& gpus = named_gpus();
  const auto* found = std::ranges::find(gpus, name, &Gpu::name);
  if (found == gpus.end()) {
    fail("unknown target '{}': the targets are {}", name,
         fmt::join(gpus | std::views::transform(&Gpu::name), ", "));
  }
  return *found;
}

Gpu with_limits_of(Gpu gpu, std::string_view name) {
  if (name.empty()) return gpu;
  const Gpu& smaller = named_gpu(name);
  gpu.portable = true;
  gpu.shared_bytes_per_block = std::min(gpu.shared_bytes_per_block, smaller.shared_bytes_per_block);
  gpu.threads_per_sm = std::min(gpu.threads_per_sm, smaller.threads_per_sm);
  gpu.cluster_limit = std::min(gpu.cluster_limit, smaller.max_cluster());
  return gpu;
}

Ceilings estimate_ceilings(const Gpu& gpu, double bus_rate) {
  const Gpu& like = *std::ranges::min_element(named_gpus(), {}, [&](const Gpu& named) {
    return std::abs(named.capability - gpu.capability);
  });
  const double size = 1.0 * gpu.sm_count / like.sm_count;
  constexpr double reached_by_copy = 0.88;  // of the bus's rate, on an H200
  return {bus_rate > 0 ? reached_by_copy * bus_rate : size * like.ceilings.bytes,
          size * like.ceilings.tensor_flops, size * like.ceilings.float32_flops,
          size * like.ceilings.float64_flops, "estimated"};
}

}  // namespace warpfuse
