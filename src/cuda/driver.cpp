#include "cuda/driver.hpp"

#include <pthread.h>

#include <atomic>
#include <string>
#include <variant>

#include "support.hpp"

namespace warpfuse::cuda {
namespace {

bool forked = false;                            // written only in a new child, which has one thread
constinit std::atomic<bool> has_begun = false;  // to start CUDA, and has not given up
[[maybe_unused]] const int notes_forks =
    pthread_atfork(nullptr, nullptr, [] { forked = has_begun; });

std::string describe(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (api.cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      api.cuGetErrorString(result, &text) != CUDA_SUCCESS) {
    return fmt::format("error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", text, name);
}

/// The driver, or why there is none.
std::variant<Driver, std::string> start() {
  try {
    const Driver api;
    int version = 0;
    api.cuDriverGetVersion(&version);
    if (version < 13000) {
      return fmt::format("the driver runs CUDA {}.{}, and CUDA 13 (driver 580) is needed",
                         version / 1000, version % 1000 / 10);
    }
    if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) return describe(api, result);
    return api;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

const Driver& driver() {
  if (forked) {
    fail("CUDA does not work in a process forked after it started: fork earlier, or spawn");
  }
  static const auto& started = *[] {
    has_begun = true;
    const auto* result = new auto(start());  // tensors may be freed during exit
    has_begun = std::holds_alternative<Driver>(*result);
    return result;
  }();
  if (const auto* reason = std::get_if<std::string>(&started)) fail("no usable GPU: {}", *reason);
  return std::get<Driver>(started);
}

bool forked_after_start() { return forked; }

void check(CUresult result, std::string_view doing) {
  if (result != CUDA_SUCCESS) fail("CUDA failed while {}: {}", doing, describe(driver(), result));
}

CUcontext current_context() {
  CUcontext current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "asking for the current context");
  return current;
}

std::shared_ptr<CUevent_st> create_event(CUevent_flags flags) {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, flags), "creating an event");
  return {event, [destroy = driver().cuEventDestroy](CUevent finished) {
            if (!forked) destroy(finished);
          }};
}

ContextScope::ContextScope(CUcontext context) {
  if (current_context() == context) return;
  check(driver().cuCtxPushCurrent(context), "switching GPUs");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

}  // namespace warpfuse::cuda
