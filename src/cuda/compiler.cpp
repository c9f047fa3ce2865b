#include "cuda/compiler.hpp"

#include <nvrtc.h>

#include <array>
#include <atomic>
#include <csignal>
#include <future>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "cuda/shared_library.hpp"
#include "kernels/headers.hpp"
#include "process/interruption.hpp"
#include "process/lifetime.hpp"
#include "support.hpp"

namespace warpfuse::cuda {
namespace {

std::atomic<int> loaded_version = 0;

struct Nvrtc {
  SharedLibrary library{"libnvrtc.so.13"};
  WARPFUSE_IMPORT(nvrtcCompileProgram);
  WARPFUSE_IMPORT(nvrtcCreateProgram);
  WARPFUSE_IMPORT(nvrtcDestroyProgram);
  WARPFUSE_IMPORT(nvrtcGetCUBIN);
  WARPFUSE_IMPORT(nvrtcGetCUBINSize);
  WARPFUSE_IMPORT(nvrtcGetErrorString);
  WARPFUSE_IMPORT(nvrtcGetProgramLog);
  WARPFUSE_IMPORT(nvrtcGetProgramLogSize);
  WARPFUSE_IMPORT(nvrtcSetFlowCallback);
  WARPFUSE_IMPORT(nvrtcVersion);

  Nvrtc() {
    int major = 0;
    int minor = 0;
    check(nvrtcVersion(&major, &minor));
    loaded_version = major * 1000 + minor * 10;
    // NVRTC opens this by its bare name, which fails in a folder that the system does not search.
    library.preload_neighbour(fmt::format("libnvrtc-builtins.so.{}.{}", major, minor));
    compile_once_for_signals();
  }

  /// NVRTC's first compile takes over some signals, so that Ctrl-C would end the process, and gives
  /// them back with other flags. So that one fails at once, and is undone as it goes.
  void compile_once_for_signals() const {
    std::map<int, struct sigaction> actions;
    for (const int number : {SIGINT, SIGTERM, SIGXFSZ})
      sigaction(number, nullptr, &actions[number]);
    nvrtcProgram program = nullptr;
    check(nvrtcCreateProgram(&program, "#error\n", "first.cu", 0, nullptr, nullptr));
    const auto compiled =
        std::async(std::launch::async, nvrtcCompileProgram, program,
                   static_cast<int>(compiler_flags().size()), compiler_flags().data());
    for (bool is_done = false; !is_done;) {
      is_done = compiled.wait_for(std::chrono::microseconds(50)) == std::future_status::ready;
      for (const auto& [number, action] : actions) sigaction(number, &action, nullptr);
    }
    nvrtcDestroyProgram(&program);
  }

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail("NVRTC failed: {}", nvrtcGetErrorString(result));
  }
};

/// The sum of the numbers that stand before `unit` in ptxas's report: "Used 32 registers".
int total_before(const std::string& log, std::string_view unit) {
  int total = 0;
  for (auto end = log.find(unit); end != std::string::npos; end = log.find(unit, end + 1)) {
    const std::size_t begin = log.find_last_not_of("0123456789", end - 1) + 1;
    if (begin < end) total += std::stoi(log.substr(begin, end - begin));
  }
  return total;
}

}  // namespace

std::span<const char* const> compiler_flags() {
  static constexpr std::array flags = {
      "-std=c++20",
      "--fmad=false",     // or else x * s - max(x * s) could be non-zero at the maximum
      "--no-cache",       // NVRTC's own cache starts CUDA, which breaks a later fork
      "--minimal",        // no textures or device runtime to declare
      "-default-device",  // for generic lambdas
      "--ptxas-options=-v",
  };
  return flags;
}

int loaded_compiler_version() { return loaded_version; }

namespace {

/// It may outlive the caller.
struct Compilation {
  std::string text;
  std::string architecture;
  bool survives_exit = is_exiting_thread();
  std::atomic<bool> abandoned = false;

  bool should_stop() const { return abandoned || (is_exiting() && !survives_exit); }
};

Cubin run_nvrtc(Compilation& source) {
  if (source.should_stop()) return {};
  static const Nvrtc api;
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const DeviceHeader& header : device_headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  api.check(api.nvrtcCreateProgram(&program, source.text.c_str(), "kernel.cu",
                                   static_cast<int>(names.size()), texts.data(), names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(api.nvrtcDestroyProgram)> cleanup(
      &program, api.nvrtcDestroyProgram);
  const auto should_stop = [](void* compilation, void* /*reserved*/) -> int {
    return static_cast<Compilation*>(compilation)->should_stop();
  };
  api.check(api.nvrtcSetFlowCallback(program, should_stop, &source));

  const std::string architecture = fmt::format("--gpu-architecture={}", source.architecture);
  std::vector<const char*> flags(compiler_flags().begin(), compiler_flags().end());
  flags.push_back(architecture.c_str());
  const nvrtcResult result =
      api.nvrtcCompileProgram(program, static_cast<int>(flags.size()), flags.data());

  std::size_t size = 0;
  api.check(api.nvrtcGetProgramLogSize(program, &size));
  std::string log(size, '\0');
  api.check(api.nvrtcGetProgramLog(program, log.data()));
  if (result != NVRTC_SUCCESS) {
    fail("NVRTC could not compile a kernel for {} ({}):\n{}\n{}", source.architecture,
         api.nvrtcGetErrorString(result), log.c_str(), source.text);
  }

  api.check(api.nvrtcGetCUBINSize(program, &size));
  Cubin cubin{{.compiler_version = loaded_version,
               .registers = total_before(log, " registers"),
               .spill_bytes = total_before(log, " bytes spill stores"),
               .static_shared_bytes = total_before(log, " bytes smem")},
              std::string(size, '\0')};
  api.check(api.nvrtcGetCUBIN(program, cubin.code.data()));
  return cubin;
}

}  // namespace

// NVRTC asks whether to stop only between its phases, so it runs on a thread that can be left.
Cubin compile(const KernelSource& source) {
  const auto compilation =
      std::make_shared<Compilation>(std::string(source.text), std::string(source.architecture));
  std::packaged_task task([compilation] {
    // It ends after NVRTC's own variables of this thread.
    [[maybe_unused]] thread_local const Indivisible whole;
    Cubin cubin = run_nvrtc(*compilation);
    guard_exit();
    return cubin;
  });
  std::future<Cubin> result = task.get_future();
  std::thread(std::move(task)).detach();
  try {
    wait_interruptibly(result);
  } catch (...) {
    compilation->abandoned = true;
    throw;
  }
  if (compilation->should_stop()) {
    // An Error might abort a process that was ending well. It is for one that waits for this
    // thread.
    std::this_thread::sleep_for(std::chrono::seconds(10));
    fail("a kernel cannot be compiled while another thread ends the process");
  }
  return result.get();
}

}  // namespace warpfuse::cuda
