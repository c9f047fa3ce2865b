// The CUDA driver API, and the two scopes that calls to it need.
#pragma once

#include <cuda.h>

#include <memory>
#include <string_view>

#include "cuda/shared_library.hpp"

namespace warpfuse::cuda {

struct Driver {
  SharedLibrary library{"libcuda.so.1"};
  WARPFUSE_IMPORT(cuCtxGetCurrent);
  WARPFUSE_IMPORT(cuCtxGetDevice);
  WARPFUSE_IMPORT(cuCtxGetDevResource);
  WARPFUSE_IMPORT(cuCtxGetId);
  WARPFUSE_IMPORT(cuCtxPopCurrent);
  WARPFUSE_IMPORT(cuCtxPushCurrent);
  WARPFUSE_IMPORT(cuCtxSynchronize);
  WARPFUSE_IMPORT(cuDeviceGet);
  WARPFUSE_IMPORT(cuDeviceGetAttribute);
  WARPFUSE_IMPORT(cuDeviceGetCount);
  WARPFUSE_IMPORT(cuDeviceGetName);
  WARPFUSE_IMPORT(cuDevicePrimaryCtxRetain);
  WARPFUSE_IMPORT(cuDeviceTotalMem);
  WARPFUSE_IMPORT(cuDriverGetVersion);
  WARPFUSE_IMPORT(cuEventCreate);
  WARPFUSE_IMPORT(cuEventDestroy);
  WARPFUSE_IMPORT(cuEventElapsedTime);
  WARPFUSE_IMPORT(cuEventQuery);
  WARPFUSE_IMPORT(cuEventRecord);
  WARPFUSE_IMPORT(cuEventSynchronize);
  WARPFUSE_IMPORT(cuFuncGetModule);
  WARPFUSE_IMPORT(cuFuncLoad);
  WARPFUSE_IMPORT(cuFuncSetAttribute);
  WARPFUSE_IMPORT(cuGetErrorName);
  WARPFUSE_IMPORT(cuGetErrorString);
  WARPFUSE_IMPORT(cuGraphAddKernelNode);
  WARPFUSE_IMPORT(cuGraphAddNode);
  WARPFUSE_IMPORT(cuGraphConditionalHandleCreate);
  WARPFUSE_IMPORT(cuGraphCreate);
  WARPFUSE_IMPORT(cuGraphDestroy);
  WARPFUSE_IMPORT(cuGraphExecDestroy);
  WARPFUSE_IMPORT(cuGraphExecUpdate);
  WARPFUSE_IMPORT(cuGraphInstantiateWithFlags);
  WARPFUSE_IMPORT(cuGraphKernelNodeSetAttribute);
  WARPFUSE_IMPORT(cuGraphLaunch);
  WARPFUSE_IMPORT(cuGraphRetainUserObject);
  WARPFUSE_IMPORT(cuInit);
  WARPFUSE_IMPORT(cuLaunchKernelEx);
  WARPFUSE_IMPORT(cuMemAlloc);
  WARPFUSE_IMPORT(cuMemAllocFromPoolAsync);
  WARPFUSE_IMPORT(cuMemcpyAsync);
  WARPFUSE_IMPORT(cuMemFree);
  WARPFUSE_IMPORT(cuMemFreeAsync);
  WARPFUSE_IMPORT(cuMemFreeHost);
  WARPFUSE_IMPORT(cuMemHostAlloc);
  WARPFUSE_IMPORT(cuMemPoolCreate);
  WARPFUSE_IMPORT(cuMemPoolSetAttribute);
  WARPFUSE_IMPORT(cuMemPoolTrimTo);
  WARPFUSE_IMPORT(cuMemsetD8Async);
  WARPFUSE_IMPORT(cuModuleEnumerateFunctions);
  WARPFUSE_IMPORT(cuModuleGetFunction);
  WARPFUSE_IMPORT(cuModuleGetFunctionCount);
  WARPFUSE_IMPORT(cuModuleLoadData);
  WARPFUSE_IMPORT(cuOccupancyMaxPotentialClusterSize);
  WARPFUSE_IMPORT(cuStreamCreate);
  WARPFUSE_IMPORT(cuStreamDestroy);
  WARPFUSE_IMPORT(cuStreamGetCaptureInfo);
  WARPFUSE_IMPORT(cuStreamGetGreenCtx);
  WARPFUSE_IMPORT(cuStreamGetId);
  WARPFUSE_IMPORT(cuStreamQuery);
  WARPFUSE_IMPORT(cuStreamSynchronize);
  WARPFUSE_IMPORT(cuStreamUpdateCaptureDependencies);
  WARPFUSE_IMPORT(cuStreamWaitEvent);
  WARPFUSE_IMPORT(cuStreamWriteValue64);
  WARPFUSE_IMPORT(cuTensorMapEncodeIm2col);
  WARPFUSE_IMPORT(cuTensorMapEncodeTiled);
  WARPFUSE_IMPORT(cuThreadExchangeStreamCaptureMode);
  WARPFUSE_IMPORT(cuUserObjectCreate);
};

/// Starts CUDA on first use. Throws, with the reason, if this process cannot use it.
const Driver& driver();
/// Whether this process was forked from one that had started CUDA, which it then cannot use.
bool forked_after_start();

/// Throws unless `result` is success. `doing` completes "CUDA failed while ...".
void check(CUresult result, std::string_view doing);

/// Null if this thread has none.
CUcontext current_context();

/// In the current context. A forked child may drop it.
std::shared_ptr<CUevent_st> create_event(CUevent_flags flags);

/// Makes a context current on this thread, and then puts back the caller's, or none.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

/// While any thread captures a graph, CUDA refuses calls such as cuMemAlloc, in case the graph
/// should have repeated them. This scope allows them, for work that is meant to happen once.
class OutsideCapture {
 public:
  OutsideCapture() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  ~OutsideCapture() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  const Driver& driver_ = driver();
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace warpfuse::cuda
