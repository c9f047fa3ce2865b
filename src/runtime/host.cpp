#include "runtime/host.hpp"

#include <cstdlib>
#include <sstream>

#include "cpu/evaluator.hpp"
#include "device/device.hpp"
#include "device/globals.hpp"
#include "runtime/layout.hpp"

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
  if (const char* list = std::getenv("WARPFUSE_ALSO_COMPILE")) {
    std::istringstream names(list);
    for (std::string name; std::getline(names, name, ',');) routing.also_compile.push_back(name);
  }
  return routing;
}

}  // namespace

void evaluate_on_host(const Graph& graph, const Call& call) {
  cpu::evaluate(graph, host_arrays(call.inputs), host_arrays(call.outputs), call.scalars,
                globals().host_random_state);
}

HostRouting& host_routing() {
  static auto& routing = *new HostRouting(routing_from_environment());
  return routing;
}

}  // namespace warpfuse
