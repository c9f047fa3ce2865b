#pragma once

#include <functional>
#include <memory>

#include "cuda/driver.hpp"

namespace warpfuse::cuda {

/// A CUDA graph of what `work` queues on the stream that it is given, in the current context. It
/// may be dropped while its launches are still queued.
std::shared_ptr<CUgraphExec_st> record_graph(const std::function<void(CUstream)>& work);

}  // namespace warpfuse::cuda
