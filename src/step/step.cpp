#include "step/step.hpp"

#include "support.hpp"

namespace warpfuse {

Signature row_major_signature(const Graph& graph) {
  Signature signature;
  for (const Spec& in : graph.inputs) signature.inputs.push_back({row_major_strides(in.shape)});
  for (const NodePtr& out : graph.outputs) {
    signature.outputs.push_back({row_major_strides(out->shape)});
  }
  return signature;
}

std::string KernelCall::source() const {
  const auto& [name, statements, threads, resident_blocks, parameter] = entry;
  return fmt::format(
      "{}\nnamespace wf {{\n\n{}\n}}  // namespace wf\n\n{}{}({}, {}{}, {}) {{ {} }}\n", includes,
      definition, body, resident_blocks > 0 ? "WF_RESIDENT_KERNEL" : "WF_KERNEL", name, threads,
      resident_blocks > 0 ? fmt::format(", {}", resident_blocks) : "", parameter, statements);
}

void Step::count_too(const Step& other) {
  bytes += other.bytes;
  flops += other.flops;
  demands.add(other.demands);
  std::ranges::copy(other.reads, std::back_inserter(reads));
  std::ranges::copy(other.writes, std::back_inserter(writes));
  std::ranges::copy(other.read_specs, std::back_inserter(read_specs));
  std::ranges::copy(other.written_specs, std::back_inserter(written_specs));
  std::ranges::copy(other.origins, std::back_inserter(origins));
}

std::vector<Leaf> leaves_of(std::span<const Step> steps) {
  std::vector<Leaf> leaves;
  for (const Step& step : steps) {
    const auto* loop = std::get_if<LoopCall>(&step.call);
    if (loop == nullptr) {
      leaves.push_back({step, 1});
      continue;
    }
    for (Leaf leaf : leaves_of(loop->steps)) {
      if (__builtin_mul_overflow(leaf.runs, loop->times, &leaf.runs))
        fail("iterate: nested loops take more steps than the limit of 2^63 - 1");
      leaves.push_back(leaf);
    }
  }
  return leaves;
}

}  // namespace warpfuse
