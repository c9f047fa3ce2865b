#include "graph/kernel.hpp"

#include <algorithm>

namespace warpfuse {

bool kind::Kernel::operator==(const Kernel& other) const {
  return info->ports == other.info->ports && info->same_config(info->config, other.info->config);
}

NodePtr operand_at(const Node& kernel, std::string_view port) {
  const std::vector<Port>& ports = kernel_info(kernel)->ports;
  const auto found = std::ranges::find(ports, port, &Port::name);
  return found != ports.end() ? kernel.operands[found - ports.begin()] : nullptr;
}

std::vector<std::size_t> ports_for(const Node& node, Port::Use use) {
  std::vector<std::size_t> places;
  for (std::size_t i = 0; node.is<kind::Kernel>() && i < node.operands.size(); ++i) {
    if (kernel_info(node)->ports[i].use == use) places.push_back(i);
  }
  return places;
}

bool has_port_for(const Node& node, Port::Use use) {
  return node.is<kind::Kernel>() &&
         std::ranges::count(kernel_info(node)->ports, use, &Port::use) > 0;
}

}  // namespace warpfuse
