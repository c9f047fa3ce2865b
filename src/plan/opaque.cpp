#include "plan/opaque.hpp"

#include "kernels/library/cub.hpp"
#include "plan/loop.hpp"

namespace warpfuse {
namespace {

Step in_library(const Node& node, std::int64_t scratch_bytes, const OpaqueArrays& arrays,
                const OuterPlan& outer) {
  OpaqueCall call{
      .kind = node.kind, .scratch_bytes = scratch_bytes, .deterministic = outer.deterministic};
  if (scratch_bytes > 0) call.scratch = outer.workspace.scratch(scratch_bytes);
  std::int64_t bytes = 0;
  const auto add = [&](auto& list, const Spec& spec, const std::vector<Address>& addresses) {
    list.push_back({spec, addresses[list.size()]});
    bytes += list.back().bytes();
  };
  for (const NodePtr& x : node.operands) add(call.operands, {x->shape, x->dtype}, arrays.operands);
  for (const Spec& result : result_specs(node)) add(call.results, result, arrays.results);
  return {.family = "library", .bytes = bytes, .call = std::move(call)};
}

}  // namespace

std::vector<Step> opaque_steps(const Node& node, const OpaqueArrays& arrays,
                               const OuterPlan& outer) {
  if (const auto* loop = node.as<kind::Loop>()) return loop_steps(*loop, arrays, outer);
  return {
      in_library(node, node.is<kind::Collective>() ? 0 : cub_scratch_bytes(node), arrays, outer)};
}

}  // namespace warpfuse
