#include "kernels/family.hpp"

#include <algorithm>

#include "support.hpp"

namespace warpfuse {

// Each is defined in its own folder.
extern const Family depthwise_family, linear_attention_family, attention_family, matmul_family,
    library_family, recurrence_family, stencil_family, reduce_family, map_family;

Families all_families() {
  static constexpr std::array table{&depthwise_family, &linear_attention_family, &attention_family,
                                    &matmul_family,    &library_family,          &recurrence_family,
                                    &stencil_family,   &reduce_family,           &map_family};
  return table;
}

std::vector<Step> cheapest_steps(Task& task, std::vector<Choice> choices) {
  if (task.group.opaque() == nullptr && task.group.kernels.empty()) {
    task.body = lower(task.group, task.around);
    if (!task.body) return {};
    arrange(*task.body);
  }
  for (const Family* family : task.families)
    std::ranges::move(family->choices(task), std::back_inserter(choices));
  if (choices.empty()) fail("internal error: no family takes {}", name(*task.group.writes[0]));
  return std::ranges::min_element(choices, {}, &Choice::clocks)->steps();
}

std::optional<Buffer> Task::result(int index) const {
  const auto found = std::ranges::find_if(group.writes, [&](const Node* node) {
    return node->is<kind::Result>() && node->as<kind::Result>()->index == index;
  });
  return found != group.writes.end() ? std::optional(around.buffer(*found)) : std::nullopt;
}

std::pair<std::vector<Address>, std::vector<Address>> Task::opaque_arrays() const {
  std::vector<Address> operands, results;
  for (const NodePtr& operand : group.opaque()->operands) {
    operands.push_back(reads_operand(*group.opaque(), *operand)
                           ? viewed(operand).address
                           : workspace.scratch(operand->size() * itemsize(operand->dtype)));
  }
  for (const auto& [shape, dtype] : result_specs(*group.opaque())) {
    const std::optional<Buffer> used = result(static_cast<int>(results.size()));
    results.push_back(used ? used->address
                           : workspace.scratch(element_count(shape) * itemsize(dtype)));
  }
  return {operands, results};
}

}  // namespace warpfuse
