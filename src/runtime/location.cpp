#include "runtime/location.hpp"

#include <sstream>

#include "cpu/evaluator.hpp"
#include "device/device.hpp"
#include "device/globals.hpp"
#include "runtime/layout.hpp"
#include "runtime/lifetimes.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

std::vector<cpu::HostArray> host_arrays(std::span<const ArrayView> views) {
  std::vector<cpu::HostArray> arrays;
  arrays.reserve(views.size());
  for (const ArrayView& view : views) arrays.push_back({view.data, strides_of(view)});
  return arrays;
}

HostRouting routing_from_environment() {
  HostRouting routing;
  std::istringstream names(environment("WARPFUSE_ALSO_COMPILE"));
  for (std::string name; std::getline(names, name, ',');) routing.also_compile.push_back(name);
  return routing;
}

}  // namespace

Location location_of(const Call& call) {
  const auto given = call.location();
  return given ? *given : default_location();
}

std::shared_ptr<void> allocate(std::size_t bytes, Location location, const Options& options) {
  if (Allocator* allocator = options.allocator) {
    void* data = allocator->allocate(bytes, location, options.stream);
    if (data == nullptr) out_of_memory(bytes, location);
    std::shared_ptr<void> owner(data, [=, stream = options.stream](void* freed) {
      allocator->deallocate(freed, bytes, location, stream);
    });
    if (reinterpret_cast<std::uintptr_t>(data) % workspace_alignment != 0) {
      fail("the allocator gave the address {}, which is not a multiple of {}", data,
           workspace_alignment);
    }
    return owner;
  }
  if (Device* device = device_at(location)) return device->allocate(bytes, options.stream);
  void* data = nullptr;
  if (posix_memalign(&data, workspace_alignment, bytes) != 0) out_of_memory(bytes, location);
  return {data, std::free};
}

void evaluate_on_host(const Graph& graph, const Call& call, Keeper* keeper) {
  std::vector<cpu::HostArray> outputs = host_arrays(call.outputs);
  for (int i = 0; keeper != nullptr && i < std::ssize(outputs); ++i) {
    if (!call.outputs[i].location) outputs[i].data = keeper->make_output(i, std::nullopt);
  }
  cpu::evaluate(graph, host_arrays(call.inputs), outputs, call.scalars,
                globals().host_random_state);
}

HostRouting& host_routing() {
  static auto& routing = *new HostRouting(routing_from_environment());
  return routing;
}

}  // namespace warpfuse
