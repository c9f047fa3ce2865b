// What a real GPU can do, measured once in each process.
#include "report/report.hpp"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <map>
#include <mutex>

#include "report/profile.hpp"
#include "runtime/loaded_plan.hpp"
#include "warpfuse/jit.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

Ceilings measure_ceilings(Device& device, Location location, const Options& options) {
  // Sizes follow the GPU's: on an H100, a copy of 400 MiB and a 16-bit product of side 8192.
  const std::int64_t side = std::bit_floor(64U * device.gpu().sm_count);
  const std::int64_t array_bytes = std::max(8 * device.gpu().l2_bytes, 4 * side * side);
  // Zeros would draw less power than real data, and
  // so run at a higher clock. Read as wider floats, these are still ordinary numbers.
  const Tensor read = made_up({{array_bytes / 2}, bfloat16}, 0, location, options);
  const Tensor written = Tensor::empty({array_bytes / 2}, bfloat16, location, options);
  const auto rate = [&](double amount, const Device::Work& work) {
    return amount / median_times(location, {&work, 1}, options)[0];
  };

  const auto multiply = jit([](Expr a, Expr b) { return matmul(a, b.mT(), "native"); });
  const auto flop_rate = [&](DType dtype, std::int64_t rows, std::int64_t k) {
    auto* first = static_cast<std::byte*>(read.data());
    const Tensor a = Tensor::wrap(first, {rows, k}, dtype, location);
    const Tensor b = Tensor::wrap(first + array_bytes / 2, {rows, k}, dtype, location);
    const Tensor c = Tensor::wrap(written.data(), {rows, rows}, dtype, location);
    return rate(2.0 * rows * rows * k, [&] { multiply(a, b, out(c), options); });
  };
  return {
      rate(2.0 * array_bytes,
           [&] { device.queue_copy(written.data(), read.data(), array_bytes, options.stream); }),
      flop_rate(bfloat16, side, side), flop_rate(float32, side / 2, side / 2),
      flop_rate(float64, side / 2, side / 8),  // short, since most GPUs are slow at it
      "measured"};
}

struct MeasuredGpus {
  std::mutex measuring;
  std::mutex reading;  // so that `as_known` never waits for a measurement
  std::map<const Device*, Ceilings> ceilings;
};

MeasuredGpus& measured_gpus() {
  static auto& gpus = *new MeasuredGpus;
  return gpus;
}

}  // namespace

Gpu as_measured(Location location, const Options& options) {
  Device& device = *device_at(location);
  MeasuredGpus& gpus = measured_gpus();
  const std::scoped_lock turn(gpus.measuring);
  if (!gpus.ceilings.contains(&device)) {
    const Ceilings ceilings =
        measure_ceilings(device, location, {options.stream, options.allocator});
    const std::scoped_lock lock(gpus.reading);
    gpus.ceilings[&device] = ceilings;
  }
  return as_known(device);
}

Gpu as_known(const Device& device) {
  Gpu gpu = device.gpu();
  MeasuredGpus& gpus = measured_gpus();
  const std::scoped_lock lock(gpus.reading);
  if (const auto found = gpus.ceilings.find(&device); found != gpus.ceilings.end()) {
    gpu.ceilings = found->second;
  }
  return gpu;
}

}  // namespace warpfuse
