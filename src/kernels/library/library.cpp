// The library family: scans and sorts in CUB, and collectives in NCCL.
#include "graph/row_methods.hpp"
#include "kernels/family.hpp"

namespace warpfuse {
namespace {

/// For a Scan or an Argsort. Only with a GPU can CUB say what it needs, so this is a bound.
std::int64_t cub_scratch_bytes(const Node& node) {
  const Node& x = *node.operands[0];
  const Rows rows{x.size() / x.shape.back(), x.shape.back()};
  // A scan keeps up to 16 bytes for each tile, and no tile has under 256 elements.
  if (node.is<kind::Scan>()) return warps_scan_whole(rows) ? 0 : x.size() / 16 + (8 << 10);
  if (rows.length <= max_block_sort) return 0;
  // Two copies of each key and its position, and 1 KiB of counters for each tile of over 1,024.
  const std::int64_t pair_bytes = std::max(itemsize(x.dtype), 4) + 4;
  return sorted_together(rows) * rows.length * (2 * pair_bytes + 1) + (256 << 10);
}

std::vector<Choice> library_choices(const Task& task) {
  const Node* node = task.group.opaque();
  if (node == nullptr || node->is<kind::Loop>()) return {};
  const auto [operands, results] = task.opaque_arrays();
  OpaqueCall call{.kind = node->kind,
                  .scratch_bytes = node->is<kind::Collective>() ? 0 : cub_scratch_bytes(*node),
                  .deterministic = task.deterministic};
  if (call.scratch_bytes > 0) call.scratch = task.workspace.scratch(call.scratch_bytes);
  std::int64_t bytes = 0;
  const auto add = [&](auto& list, const Spec& spec, const std::vector<Address>& addresses) {
    list.push_back({spec, addresses[list.size()]});
    bytes += list.back().bytes();
  };
  for (const NodePtr& x : node->operands) add(call.operands, {x->shape, x->dtype}, operands);
  for (const Spec& result : result_specs(*node)) add(call.results, result, results);
  const Step step{.family = "library", .bytes = bytes, .call = std::move(call)};
  return {{memory_clocks(bytes), [step] { return std::vector{step}; }}};
}

}  // namespace

extern const Family library_family{.choices = library_choices};

}  // namespace warpfuse
