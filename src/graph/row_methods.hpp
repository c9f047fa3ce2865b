// How rows are scanned and sorted. The planner reads this to set scratch memory aside, and nvcc
// reads it to build the kernels, so it includes nothing of the project's.
#pragma once

#include <algorithm>
#include <cstdint>

namespace warpfuse {

/// Row-major.
struct Rows {
  std::int64_t count = 1;
  std::int64_t length = 1;
};

/// A warp scans a whole row, unless the rows are long and too few to fill the GPU.
constexpr bool warps_scan_whole(Rows rows) { return rows.length <= 2048 || rows.count >= 2048; }

/// The longest row that one block sorts on chip.
constexpr std::int64_t max_block_sort = 4096;

/// How many longer rows the whole GPU sorts together: enough to hide the launches, and no more,
/// since each key takes scratch.
constexpr std::int64_t sorted_together(Rows rows) {
  return std::clamp<std::int64_t>((1 << 24) / rows.length, 1, rows.count);
}

}  // namespace warpfuse
