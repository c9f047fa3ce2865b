// With WARPFUSE_PLAN_DUMPS naming a folder, calls on CPU arrays do not run. Their plans go there
// instead, whole, each in a file named by its hash. A change that should leave plans alone must
// leave the folder's names alone.
#include <fmt/os.h>
#include <fmt/ranges.h>

#include <cstdlib>
#include <filesystem>

#include "device/device.hpp"
#include "plan/plan.hpp"
#include "support.hpp"

namespace warpfuse::emulator {
namespace {

std::string dump(const Address& address) {
  return fmt::format("{}+{}", address.slot, address.offset);
}

std::string dump(const KernelCall& call) {
  const auto [blocks, threads, cluster, shared_bytes] = call.launch;
  std::string text =
      fmt::format("{} <<<{}, {}, {}, {}>>>\narguments {:02x}\n", call.entry.name, blocks, threads,
                  cluster, shared_bytes, fmt::join(call.arguments, ""));
  for (const auto [position, slot] : call.patches)
    text += fmt::format("patch {} with slot {}\n", position, slot);
  for (const TensorMap& map : call.tensor_maps) {
    text += fmt::format("tensor map {}: {} {} {} {} {}\n", map.position, map.lengths, map.strides,
                        map.box_rows, map.reads_ahead, map.element_bytes);
    for (const auto [length, lower, upper, stride] : map.im2col)
      text += fmt::format("im2col {} {} {} {}\n", length, lower, upper, stride);
  }
  return text + call.source();
}

std::string dump(const MatmulCall& call) {
  std::string text =
      fmt::format("cuBLASLt {} {}x{}x{}x{}, tf32 {}, scratch {} {}\n", name(call.dtype), call.batch,
                  call.m, call.n, call.k, call.tf32, dump(call.scratch), call.scratch_bytes);
  if (call.bias) text += fmt::format("bias {}\n", dump(*call.bias));
  for (const Matrix& x : {call.a, call.b, call.c}) {
    text += fmt::format("matrix {} {} {} {} {}\n", dump(x.address), x.alignment, x.row_stride,
                        x.column_stride, x.batch_stride);
  }
  return text;
}

std::string dump(const OpaqueCall& call) {
  std::string text = fmt::format("library, deterministic {}, scratch {} {}\n", call.deterministic,
                                 dump(call.scratch), call.scratch_bytes);
  for (const auto& arrays : {call.operands, call.results}) {
    for (const auto& [spec, address] : arrays)
      text += fmt::format("array {}{} {}\n", name(spec.dtype), spec.shape, dump(address));
  }
  return text;
}

std::string dump(const LoopCall&) { return ""; }  // its leaves are listed

std::string dump(const Plan& plan) {
  std::string text = fmt::format("workspace {}\n", plan.workspace_bytes);
  for (const auto [offset, bytes] : plan.rooms) text += fmt::format("room {} {}\n", offset, bytes);
  for (const auto& [step, runs] : leaves_of(plan.steps)) {
    text += fmt::format("\n{} {} x{}: {}\n{} bytes, {} FLOPs, {} tiles, {} time steps, {}{}{}\n",
                        step.family, step.operations, runs, step.reason, step.bytes, step.flops,
                        step.tiles, step.time_steps, step.precision, step.joins ? ", joins" : "",
                        step.gate ? ", gate " + dump(step.gate->address) : "");
    text += std::visit([](const auto& call) { return dump(call); }, step.call);
  }
  return text;
}

[[maybe_unused]] const bool is_dumping = [] {
  const char* folder = std::getenv("WARPFUSE_PLAN_DUMPS");
  if (folder == nullptr) return false;
  std::filesystem::create_directories(folder);
  host_routing().instead = [folder](const Graph& graph, const Signature& signature) {
    for (const char* target : {"h100", "a100"}) {
      const std::string text = dump(make_plan(graph, signature, named_gpu(target)));
      fmt::output_file(fmt::format("{}/{:016x}", folder, std::hash<std::string>()(text)))
          .print("{}", text);
    }
  };
  return true;
}();

}  // namespace
}  // namespace warpfuse::emulator
