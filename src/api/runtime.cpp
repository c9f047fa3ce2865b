#include "warpfuse/runtime.hpp"

#include <pthread.h>

#include <atomic>
#include <random>

#include "cuda/cuda_device.hpp"
#include "cuda/nccl.hpp"
#include "device/device.hpp"
#include "device/globals.hpp"
#include "runtime/faults.hpp"

namespace warpfuse {
namespace {

std::vector<Device*> devices_in_use() {
  std::vector<Device*> devices = cuda::started_devices();
  if (Device* stand_in = host_routing().device) devices.push_back(stand_in);
  return devices;
}

void start_host_generator() {
  if (!globals().is_seeded) globals().host_random_state = first_random_state();
}
// When the library is loaded, and again in each forked child.
[[maybe_unused]] const int generator_started =
    (start_host_generator(), pthread_atfork(nullptr, nullptr, start_host_generator));

}  // namespace

Globals& globals() {
  static constinit Globals instance;
  return instance;
}

std::int64_t first_random_state() {
  if (globals().is_seeded) return globals().seeded_random_state;
  std::random_device entropy;
  return std::uniform_int_distribution<std::int64_t>()(entropy);
}

Device* device_at(Location location) {
  return location.is_cpu() ? host_routing().device : &cuda::device(location.device);
}

void synchronize() {
  const std::vector<Device*> devices = devices_in_use();
  for (Device* device : devices) device->synchronize();
  cuda::inspect_transports();
  if (!devices.empty()) collect_faults();
}

void synchronize(Location location, Stream stream) {
  Device* device = device_at(location);
  if (device == nullptr) return;
  device->synchronize(stream);
  cuda::inspect_transports();
  collect_faults(device);
}

Stats stats() { return {globals().compiles, globals().disk_hits, globals().launches}; }

void seed(std::int64_t value) {
  // Each draw adds one to the state, so neighbouring seeds must start far apart.
  const auto state = static_cast<std::int64_t>(value * 0x9e3779b97f4a7c15ULL);
  globals().seeded_random_state = state;
  globals().is_seeded = true;
  std::atomic_ref(globals().host_random_state).store(state);
  for (Device* device : devices_in_use()) {
    device->synchronize();
    device->copy(device->random_state(), &state, sizeof(state));
  }
}

}  // namespace warpfuse
