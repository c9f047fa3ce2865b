#include "emulator/opaque.hpp"

#include <cstring>

#include "cpu/evaluator.hpp"
#include "emulator/violation.hpp"

namespace warpfuse::emulator {

void run_opaque(const OpaqueCall& call, std::span<const std::uint64_t> slots,
                const GlobalMemory& global) {
  std::vector<Touch> touched;
  const auto claim = [&](Address address, std::int64_t bytes, Access access, int alignment) {
    char* data = reinterpret_cast<char*>(address.in(slots));
    // The evaluator would get an overlap right, and the library would not.
    for (const Touch& other : touched) {
      if (access == Access::write && data < other.address + other.bytes &&
          other.address < data + bytes) {
        violate("writes over another of its arrays");
      }
    }
    global.check(touched.emplace_back(Touch{access, data, bytes, alignment}));
    return data;
  };
  const auto claim_all = [&](const std::vector<OpaqueCall::Array>& arrays, Access access) {
    std::vector<cpu::HostArray> claimed;
    for (const auto& [spec, address] : arrays) {
      const std::int64_t bytes = element_count(spec.shape) * itemsize(spec.dtype);
      claimed.push_back(
          {claim(address, bytes, access, vector_bytes), row_major_strides(spec.shape)});
    }
    return claimed;
  };
  const auto operands = claim_all(call.operands, Access::read);
  const auto results = claim_all(call.results, Access::write);
  if (call.scratch_bytes > 0) {
    std::memset(claim(call.scratch, call.scratch_bytes, Access::write, workspace_alignment), poison,
                call.scratch_bytes);
  }

  Graph graph;
  std::vector<NodePtr> inputs;
  for (const auto& [spec, address] : call.operands) {
    inputs.push_back(
        make_node(kind::Input{static_cast<int>(inputs.size())}, spec.dtype, spec.shape));
    graph.inputs.push_back(spec);
  }
  graph.outputs = opaque_results(call.kind, inputs);
  std::int64_t no_random_state = 0;
  cpu::evaluate(graph, operands, results, {}, no_random_state);
}

}  // namespace warpfuse::emulator
