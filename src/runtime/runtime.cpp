#include "warpfuse/runtime.hpp"

#include <atomic>
#include <limits>

#include "cuda/cuda_device.hpp"
#include "cuda/nccl.hpp"
#include "runtime/device.hpp"
#include "runtime/globals.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

std::vector<Device*> devices_in_use() {
  std::vector<Device*> devices = cuda::started_devices();
  if (Device* stand_in = host_routing().device) devices.push_back(stand_in);
  return devices;
}

}  // namespace

Globals& globals() {
  static constinit Globals instance;
  return instance;
}

Device* device_at(Location location) {
  return location.is_cpu() ? host_routing().device : &cuda::device(location.device);
}

void raise_fault(Device& device, Stream stream) {
  dist::raise_group_failure();
  const std::atomic_ref<Fault> word(*device.fault());
  if (word.load(std::memory_order_relaxed) == 0) return;
  if (!device.capturing(stream)) device.synchronize(stream);
  const Fault fault = word.exchange(0);
  if (fault == 0) return;  // another thread raised it
  using Limits = std::numeric_limits<std::int32_t>;
  const auto index = static_cast<std::int32_t>(fault);
  const Fault length = (fault >> 32) - 1;
  fail("index {}{} is out of range for an axis of length {}{}, in an earlier call on the GPU",
       index, index == Limits::max() || index == Limits::min() ? " or beyond" : "", length,
       length + 1 == std::numeric_limits<std::uint32_t>::max() ? " or more" : "");
}

void synchronize() {
  const std::vector<Device*> devices = devices_in_use();
  for (Device* device : devices) device->synchronize();
  cuda::inspect_transports();
  for (Device* device : devices) raise_fault(*device);
}

void synchronize(Location location, Stream stream) {
  Device* device = device_at(location);
  if (device == nullptr) return;
  device->synchronize(stream);
  cuda::inspect_transports();
  raise_fault(*device, stream);
}

Stats stats() { return {globals().compiles, globals().disk_hits, globals().launches}; }

void seed(std::int64_t value) {
  // Each draw adds one to the state, so neighbouring seeds must start far apart.
  const auto state = static_cast<std::int64_t>(value * 0x9e3779b97f4a7c15ULL);
  globals().seeded_random_state = state;
  std::atomic_ref(globals().host_random_state).store(state);
  for (Device* device : devices_in_use()) {
    device->synchronize();
    device->copy(device->random_state(), &state, sizeof(state));
  }
}

}  // namespace warpfuse
