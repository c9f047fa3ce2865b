#include "cuda/replay.hpp"

#include <span>

#include "support.hpp"

namespace warpfuse::cuda {
namespace {

constexpr std::string_view recording_steps = "recording a loop's steps";

struct Recording {
  CUgraph graph = nullptr;
  CUgraphNode last = nullptr;
};
thread_local Recording* current_recording = nullptr;

}  // namespace

std::shared_ptr<CUgraphExec_st> record_graph(const std::function<void()>& work) {
  const OutsideCapture outside;
  Recording recording;
  check(driver().cuGraphCreate(&recording.graph, 0), recording_steps);
  const std::unique_ptr<CUgraph_st, decltype(&cuGraphDestroy)> owned(recording.graph,
                                                                     driver().cuGraphDestroy);
  const ScopedValue current(current_recording, &recording);
  work();
  CUgraphExec executable = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&executable, recording.graph, 0), recording_steps);
  return {executable, driver().cuGraphExecDestroy};
}

bool is_recording() { return current_recording != nullptr; }

void record_launch(const CUlaunchConfig& config, CUfunction function, void** parameters) {
  auto& [graph, last] = *current_recording;
  const CUDA_KERNEL_NODE_PARAMS launch{
      .func = function,
      .gridDimX = config.gridDimX,
      .gridDimY = config.gridDimY,
      .gridDimZ = config.gridDimZ,
      .blockDimX = config.blockDimX,
      .blockDimY = config.blockDimY,
      .blockDimZ = config.blockDimZ,
      .sharedMemBytes = config.sharedMemBytes,
      .kernelParams = parameters,
  };
  CUgraphNode node = nullptr;
  const bool follows = last != nullptr;
  check(driver().cuGraphAddKernelNode(&node, graph, follows ? &last : nullptr, follows ? 1 : 0,
                                      &launch),
        recording_steps);
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    check(driver().cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value),
          recording_steps);
  }
  last = node;
}

}  // namespace warpfuse::cuda
