// The only CUDA calls of the example. The driver is opened at run time, so that the program also
// starts where there is none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <functional>

#include "common.hpp"

inline void* driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = driver != nullptr ? dlsym(driver, name) : nullptr;
  if (function == nullptr) fail("the CUDA driver has no {}", name);
  return function;
}

inline void check_cuda(CUresult result, const char* name) {
  if (result != CUDA_SUCCESS) fail("{} failed with CUDA error {}", name, static_cast<int>(result));
}

// The name is expanded before it is quoted, so cuda.h's macros choose the function's version.
#define QUOTE(text) #text
#define DRIVER(name) reinterpret_cast<decltype(&(name))>(driver_function(QUOTE(name)))
#define CHECKED(name, ...) check_cuda(DRIVER(name)(__VA_ARGS__), #name)

/// What `work` queues on the stream that it is given, to be replayed with one launch.
class CudaGraph {
 public:
  CudaGraph(wf::Location gpu, const std::function<void(wf::Stream)>& work) {
    CUcontext context = nullptr;
    CHECKED(cuDevicePrimaryCtxRetain, &context, gpu.device);
    CHECKED(cuCtxSetCurrent, context);
    CHECKED(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
    CHECKED(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_GLOBAL);
    work(stream_);
    CHECKED(cuStreamEndCapture, stream_, &graph_);
    CHECKED(cuGraphInstantiate, &instance_, graph_, 0);
  }
  CudaGraph(const CudaGraph&) = delete;
  ~CudaGraph() {
    DRIVER(cuGraphExecDestroy)(instance_);
    DRIVER(cuGraphDestroy)(graph_);
    DRIVER(cuStreamDestroy)(stream_);
  }

  void replay() const { CHECKED(cuGraphLaunch, instance_, stream_); }

 private:
  CUstream stream_ = nullptr;
  CUgraph graph_ = nullptr;
  CUgraphExec instance_ = nullptr;
};
