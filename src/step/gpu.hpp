#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "warpfuse/report.hpp"

namespace warpfuse {

/// All that planning and reports know of a GPU.
struct Gpu {
  std::string name;
  int capability = 0;  // 90 for compute capability 9.0
  int sm_count = 0;
  int threads_per_sm = 0;
  int shared_bytes_per_block = 0;  // with opt-in
  Ceilings ceilings;
  std::int64_t l2_bytes = 0;  // this and the next are zero for a named target
  std::int64_t memory_bytes = 0;
  bool portable = false;  // use only what every GPU has for products
  int cluster_limit = 8;  // the most that needs no opt-in, or less on a part of a GPU

  /// Whether it runs the matmul family, whose instructions only Hopper has.
  bool fuses_products() const { return capability == 90 && !portable; }
  /// The most blocks in a cluster.
  int max_cluster() const { return capability >= 90 ? cluster_limit : 1; }
  /// NVRTC's name for it, such as "sm_90a".
  std::string architecture() const;
};

/// One of a100, l40s, h100, h200, b200 and rtx5090. Throws for any other name.
const Gpu& named_gpu(std::string_view name);

/// Until they are measured: from the bytes a second that its memory bus carries, if known, and from
/// the named target whose SMs are most like its own.
Ceilings estimate_ceilings(const Gpu& gpu, double bus_rate);

}  // namespace warpfuse
