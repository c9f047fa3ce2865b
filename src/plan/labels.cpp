// What reports say of a step.
#include <algorithm>

#include "plan/group.hpp"

namespace warpfuse {
namespace {

/// Whether it computes nothing that a user would look for.
bool is_plumbing(const Node& node) {
  const KernelInfo* maker = node.is<kind::Result>() ? kernel_info(*node.operands[0]) : nullptr;
  return node.is<kind::Constant, kind::Scalar, kind::View, kind::Reshape, kind::Materialize>() ||
         is_map(node, Op::convert) || (maker != nullptr && !maker->names_results);
}

}  // namespace

void label(const Group& group, Step& step) {
  std::vector<std::string> names;
  std::vector<OriginPtr> of_plumbing;
  std::vector<Spec> reads;
  NodeSet seen;
  const auto visit = [&](const auto& self, const Node* node) -> void {
    if (!seen.insert(node).second) return;
    if (group.reads.contains(node)) return reads.push_back({node->shape, node->dtype});
    for (const NodePtr& operand : node->operands) self(self, operand.get());
    const bool plumbing = is_plumbing(*node);
    if (node->origin) (plumbing ? of_plumbing : step.origins).push_back(node->origin);
    if (!plumbing && std::ranges::count(names, name(*node)) == 0) names.emplace_back(name(*node));
  };
  for (const Node* node : group.writes) {
    visit(visit, node);
    const bool has_only_results = node->is<kind::Kernel>() && node->shape.empty();
    if (!has_only_results) step.written_specs.push_back({node->shape, node->dtype});
  }
  if (step.origins.empty()) step.origins = std::move(of_plumbing);
  if (names.empty()) names.emplace_back("copy");
  if (step.operations.empty()) {
    step.operations = std::move(names);
    step.read_specs = std::move(reads);
  }
  if (step.reason.empty()) step.reason = group.reason;
}

}  // namespace warpfuse
