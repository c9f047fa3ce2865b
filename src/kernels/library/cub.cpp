#include "kernels/library/cub.hpp"

namespace warpfuse {

std::int64_t cub_scratch_bytes(const Node& node) {
  const Node& x = *node.operands[0];
  const Rows rows = along_last_axis(x.shape);
  // A scan keeps up to 16 bytes for each tile, and no tile has under 256 elements.
  if (node.is<kind::Scan>()) return warps_scan_whole(rows) ? 0 : x.size() / 16 + (8 << 10);
  if (rows.length <= max_block_sort) return 0;
  // Two copies of each key and its position, and 1 KiB of counters for each tile of over 1,024.
  const std::int64_t pair_bytes = std::max(itemsize(x.dtype), 4) + 4;
  return sorted_together(rows) * rows.length * (2 * pair_bytes + 1) + (256 << 10);
}

}  // namespace warpfuse
