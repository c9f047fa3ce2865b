#include "kernels/family.hpp"

#include <algorithm>

namespace warpfuse {

// Each is defined in its own folder.
extern const Family attention_family, matmul_family, library_family, stencil_family, reduce_family,
    map_family;

Families all_families() {
  static constexpr std::array table{&attention_family, &matmul_family, &library_family,
                                    &stencil_family,   &reduce_family, &map_family};
  return table;
}

std::optional<Buffer> Task::result(int index) const {
  const auto found = std::ranges::find_if(group.writes, [&](const Node* node) {
    return node->is<kind::Result>() && node->as<kind::Result>()->index == index;
  });
  return found != group.writes.end() ? std::optional(around.buffer(*found)) : std::nullopt;
}

std::pair<std::vector<Address>, std::vector<Address>> Task::opaque_arrays() const {
  std::vector<Address> operands, results;
  for (const NodePtr& operand : group.opaque()->operands)
    operands.push_back(viewed(operand).address);
  for (const auto& [shape, dtype] : result_specs(*group.opaque())) {
    const std::optional<Buffer> used = result(static_cast<int>(results.size()));
    results.push_back(used ? used->address
                           : workspace.scratch(element_count(shape) * itemsize(dtype)));
  }
  return {operands, results};
}

}  // namespace warpfuse
