#include "cuda/replay.hpp"

#include <exception>

namespace warpfuse::cuda {

std::shared_ptr<CUgraphExec_st> record_graph(const std::function<void(CUstream)>& work) {
  constexpr std::string_view doing = "recording a loop's steps";
  const OutsideCapture outside;
  // The caller's stream may be the legacy one, which cannot be captured.
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), doing);
  const std::shared_ptr<CUstream_st> owned_stream(stream, driver().cuStreamDestroy);

  check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), doing);
  std::exception_ptr failure;
  try {
    work(stream);
  } catch (...) {
    failure = std::current_exception();
  }
  CUgraph graph = nullptr;
  const CUresult ended = driver().cuStreamEndCapture(stream, &graph);
  const std::unique_ptr<CUgraph_st, decltype(&cuGraphDestroy)> owned(graph,
                                                                     driver().cuGraphDestroy);
  if (failure) std::rethrow_exception(failure);
  check(ended, doing);

  CUgraphExec executable = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&executable, graph, 0), doing);
  return {executable, driver().cuGraphExecDestroy};
}

}  // namespace warpfuse::cuda
