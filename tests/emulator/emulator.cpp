#include "emulator/emulator.hpp"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <future>
#include <map>
#include <thread>

#include "emulator/cluster.hpp"
#include "emulator/matmul.hpp"
#include "emulator/opaque.hpp"
#include "emulator/tensor_units.hpp"
#include "emulator/violation.hpp"
#include "runtime/faults.hpp"

namespace warpfuse::emulator {
namespace {

constexpr int max_block_threads = 1024;
constexpr int max_argument_bytes = 32764;
constexpr std::int64_t max_blocks = 0x7fffffff;

thread_local GlobalMemory call_memory;

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

void check_launch(const std::string& name, const Entry& entry, const Launch& launch,
                  const Gpu& gpu) {
  const auto require = [&](const char* what, std::int64_t value, int low, std::int64_t high) {
    if (value >= low && value <= high) return;
    fail("kernel {} is launched with {} {}, outside {}..{}", name, value, what, low, high);
  };
  require("blocks", launch.blocks, 1, max_blocks);
  require("threads", launch.threads, 1, std::min(entry.max_threads, max_block_threads));
  require("blocks in a cluster", launch.cluster, 1, gpu.max_cluster());
  require("bytes of shared memory", launch.shared_bytes, 0, gpu.shared_bytes_per_block);
  require("bytes of arguments", entry.argument_bytes, 1, max_argument_bytes);
  if (launch.blocks % launch.cluster != 0) {
    fail("kernel {} is launched with {} blocks in clusters of {}", name, launch.blocks,
         launch.cluster);
  }
}

}  // namespace

Emulator::Emulator(const Settings& settings)
    : seed(settings.seed),
      gpu_{.name = "emulator",
           .capability = 90,
           .sm_count = settings.sm_count,
           .threads_per_sm = 2048,
           .shared_bytes_per_block = 227 << 10,
           .l2_bytes = 64 << 10},
      compiler_(settings.cache, settings.compiler_flags) {
  gpu_.ceilings = estimate_ceilings(gpu_, 25e9 * gpu_.sm_count);
  gpu_ = with_limits_of(gpu_, settings.limits);
}

std::vector<Device::Kernel> Emulator::load(std::span<const KernelStep> steps) {
  std::vector<Kernel> kernels(steps.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = 0; (i = next++) < steps.size();) kernels[i] = load_one(*steps[i].call);
  };
  std::vector<std::future<void>> workers;
  while (workers.size() + 1 <
         std::min<std::size_t>(std::thread::hardware_concurrency(), steps.size())) {
    workers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (auto& worker : workers) worker.get();
  return kernels;
}

Device::Kernel Emulator::load_one(const KernelCall& call) const {
  const HostKernel kernel = compiler_.compile(call);
  const int bytes = kernel.entry->argument_bytes;
  if (std::ssize(call.arguments) < bytes || std::ssize(call.arguments) > round_up(bytes, 8)) {
    fail("kernel {} takes {} bytes of arguments, and is given {}\n  in {}", call.entry.name, bytes,
         call.arguments.size(), kernel.source.string());
  }
  return [this, kernel, bytes, name = call.entry.name, maps = call.tensor_maps](
             const Launch& launch, std::byte* given, Stream) {
    check_launch(name, *kernel.entry, launch, gpu_);
    for (const TensorMap& map : maps) EncodedMap::encode(map, given);
    struct alignas(TensorMap::bytes) Line {
      std::array<std::byte, TensorMap::bytes> bytes;
    };
    std::vector<Line> arguments(ceil_div(bytes, TensorMap::bytes));
    std::memcpy(arguments.data(), given, bytes);
    try {
      run_clusters(*kernel.entry, launch, arguments.data(), call_memory, seed);
    } catch (const Violation& violation) {
      fail("kernel {}: {}{}\n  in {}\n  with {} blocks of {} threads in clusters of {}, seed {}",
           name, violation.message, kernel.describe(violation.stack), kernel.source.string(),
           launch.blocks, launch.threads, launch.cluster, seed);
    }
  };
}

Device::LibraryCall Emulator::load(MatmulCall& call) {
  call.scratch_bytes /= 2;  // as cuBLASLt seldom needs it all
  return [call](std::span<const std::uint64_t> slots, Stream) {
    try {
      run_matmul(call, slots, call_memory);
    } catch (const Violation& violation) {
      fail("a library matmul of {} x {} x {} x {} {}", call.batch, call.m, call.n, call.k,
           violation.message);
    }
  };
}

Device::LibraryCall Emulator::load(const OpaqueCall& call) {
  return [call](std::span<const std::uint64_t> slots, Stream) {
    try {
      run_opaque(call, slots, call_memory);
    } catch (const Violation& violation) {
      fail("a library's {} {}", name(Node{call.kind}), violation.message);
    }
  };
}

void Emulator::begin_call(std::span<const ArrayView> inputs, std::span<const ArrayView> outputs,
                          std::span<std::byte> workspace) {
  call_memory = {};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    call_memory.add(fmt::format("input {}", i), inputs[i], false);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    call_memory.add(fmt::format("output {}", i), outputs[i], true);
  }
  call_memory.add("the workspace", workspace.data(), std::ssize(workspace), true);
  call_memory.add("the fault words", &faults_of_thread(*this), sizeof(Faults), true);
  call_memory.add("the random state", &random_state_, sizeof random_state_, true);
  std::ranges::fill(workspace, std::byte{poison});
}

std::shared_ptr<void> Emulator::allocate_unordered(std::size_t bytes) {
  constexpr std::align_val_t alignment{workspace_alignment};
  void* data = operator new(bytes, alignment, std::nothrow);
  if (data == nullptr) fail("out of memory: the emulator cannot allocate {} bytes", bytes);
  std::memset(data, poison, bytes);
  return {data, [](void* memory) { operator delete(memory, alignment); }};
}

void Emulator::copy(void* to, const void* from, std::size_t bytes) {
  std::memmove(to, from, bytes);
}

std::vector<double> Emulator::time(std::span<const Work> work, std::span<std::byte>, Stream) {
  std::vector<double> seconds;
  for (const Work& piece : work) {
    piece();
    seconds.push_back(fake_seconds());
  }
  return seconds;
}

Emulator& instance(const std::string& limits) {
  static auto& emulators = *new std::map<std::string, Emulator>;
  const Settings settings{
      .cache = setting("WARPFUSE_EMULATOR_CACHE", EMULATOR_CACHE),
      .compiler_flags = setting("WARPFUSE_EMULATOR_FLAGS", ""),
      .seed = static_cast<std::uint32_t>(std::stoul(setting("WARPFUSE_EMULATOR_SEED", "0"))),
      .sm_count = std::stoi(setting("WARPFUSE_EMULATOR_SMS", "4")),
      .limits = limits.empty() ? setting("WARPFUSE_LIMITS", "") : limits,
  };
  return emulators.try_emplace(limits, settings).first->second;
}

namespace {

std::vector<std::vector<std::string>>& outer_targets() {
  static std::vector<std::vector<std::string>> stack;
  return stack;
}

}  // namespace

// For tests/python/emulator.py.
extern "C" void warpfuse_start_emulating(std::uint32_t seed, const char* limits) {
  instance(limits).seed = seed;
  host_routing().device = &instance(limits);
}
extern "C" void warpfuse_stop_emulating() { host_routing().device = nullptr; }
/// Stands in for WARPFUSE_ALSO_COMPILE until `warpfuse_pop_targets`.
extern "C" void warpfuse_push_targets(const char* const* targets, int count) {
  outer_targets().push_back(std::move(host_routing().also_compile));
  host_routing().also_compile.assign(targets, targets + count);
}
extern "C" void warpfuse_pop_targets() {
  host_routing().also_compile = std::move(outer_targets().back());
  outer_targets().pop_back();
}

}  // namespace warpfuse::emulator
