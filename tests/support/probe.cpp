#include "support/probe.hpp"

#include <algorithm>
#include <array>
#include <numeric>

namespace warpfuse::test {
namespace {

constexpr std::int64_t least_ints = 1024;

constexpr const char* prologue = R"(#include "copy_loader.cuh"
using namespace wf;
#define opaque(number) (read(in) == 0 ? number : decltype(number)(b))
struct Arrays { const int* in; int* out; int* scratch; TensorMap halves; };
)";
constexpr const char* declarations = R"(
  const int* const in = arguments.in;
  int *const out = arguments.out, *const scratch = arguments.scratch;
  const int t = thread_index(), b = block_index(), i = b * block_threads() + t;
  int* const shared = reinterpret_cast<int*>(shared_memory());
  Barrier* const barrier = reinterpret_cast<Barrier*>(shared + 64);
  const auto send = [&](int to, int word, Barrier* landed, int rank) {
    send_word(reinterpret_cast<unsigned*>(shared + to), word, landed, rank);
  };
)";

/// Ints in a device's memory.
struct Buffer {
  Shape shape;
  std::shared_ptr<void> memory;

  Buffer(Device& device, const std::vector<int>& values)
      : shape{std::ssize(values)}, memory(device.allocate_unordered(values.size() * sizeof(int))) {
    device.copy(memory.get(), values.data(), values.size() * sizeof(int));
  }
  ArrayView view() const { return {memory.get(), int32, shape}; }
};

}  // namespace

KernelCall probe_kernel(const std::string& statements) {
  KernelCall call{.body = prologue,
                  .entry = {"probe", declarations + statements + "\n", 256, 0, "Arrays"},
                  .arguments = std::vector<std::byte>(2 * TensorMap::bytes)};
  if (statements.find("arguments.halves") != std::string::npos) {
    call.tensor_maps = {{TensorMap::bytes, {80, 24, 1, 1}, {160, 16, 16}, 64}};
    // Two images of 3 by 4 pixels, which are visited at x = -1, 1, 3 and y = 0, 1.
    if (statements.find("tma_load_im2col") != std::string::npos)
      call.tensor_maps[0].im2col = {{4, -1, 0, 2}, {3, 0, -1, 1}};
  }
  return call;
}

std::vector<int> run_probe(Device& device, const std::string& statements, const Launch& launch) {
  std::vector<int> results(launch.blocks * launch.threads);
  std::vector<int> counting(std::max<std::int64_t>(std::ssize(results), least_ints));
  std::iota(counting.begin(), counting.end(), 0);
  const Buffer in(device, counting);
  const Buffer out(device, results);
  const Buffer scratch(device, std::vector<int>(least_ints));

  KernelCall call = probe_kernel(statements);
  call.launch = launch;
  const Device::Kernel kernel = device.load(std::array{Device::KernelStep{&call}})[0];
  device.begin_call(std::array{in.view()}, std::array{out.view(), scratch.view()}, {});
  std::array<void*, 32> pointers = {in.memory.get(), out.memory.get(), scratch.memory.get()};
  pointers[TensorMap::bytes / sizeof(void*)] = in.memory.get();
  kernel(launch, reinterpret_cast<std::byte*>(pointers.data()), nullptr);
  device.synchronize();
  device.copy(results.data(), out.memory.get(), results.size() * sizeof(int));
  return results;
}

}  // namespace warpfuse::test
