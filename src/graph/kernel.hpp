// The planner's one node: work that a family's skeleton does. Only a family's rewrites make one, so
// a traced graph has none. All that the planner needs to know of it is declared here, as data.
#pragma once

#include <any>
#include <string_view>

#include "graph/node.hpp"

namespace warpfuse {

struct Buffer;
struct Reader;

/// How a kernel takes one of its operands.
struct Port {
  enum class Use : std::uint8_t {
    read,     // from memory
    updated,  // in a private copy, which the kernel changes
    spliced,  // never stored: it becomes a function of the body, which the skeleton calls
    summed,   // at each point of the group that the kernel joins, and summed down the columns
  };

  std::string_view name;
  Use use = Use::read;
  const Reader* reader = nullptr;  // read: what the skeleton can address; null if anything
  bool transposed = false;         // read: the reader takes the operand's transpose
  int result = -1;                 // updated: the Result that lies in its place
  bool rare = false;               // spliced: it is called so seldom that its cost does not count
  bool operator==(const Port&) const = default;
};

struct KernelInfo {
  std::string_view name;       // among a step's operations
  std::string_view noun;       // in "... needs its result in memory"
  bool names_results = false;  // its Results are among a step's operations too
  /// Whether its result is a value of the body, from which more math can go on in registers.
  bool takes_epilogue = false;
  /// Why what reads its result needs another kernel; empty if it may not.
  std::string_view ends_group;
  /// Whether it can write this node, which is itself or a Result, there. Null if anywhere.
  bool (*can_write)(const Node&, const Buffer&) = nullptr;
  /// Whether it also writes an output that is a permutation of a result, where `can_write` agrees.
  bool permutes_results = false;

  // `kernel_node` fills these in.
  std::vector<Port> ports;  // one for each operand
  std::any config;          // of a type that its family owns
  bool (*same_config)(const std::any&, const std::any&) = nullptr;
};

/// A port whose operand is null is left out.
using Ported = std::vector<std::pair<Port, NodePtr>>;

template <class Config>
NodePtr kernel_node(KernelInfo info, Config config, DType dtype, Shape shape,
                    const Ported& ported) {
  info.config = std::move(config);
  info.same_config = [](const std::any& a, const std::any& b) {
    return a.type() == b.type() && *std::any_cast<Config>(&a) == *std::any_cast<Config>(&b);
  };
  Nodes operands;
  for (const auto& [port, operand] : ported) {
    if (!operand) continue;
    info.ports.push_back(port);
    operands.push_back(operand);
  }
  return make_node(kind::Kernel{std::make_shared<KernelInfo>(std::move(info))}, dtype,
                   std::move(shape), std::move(operands));
}

/// Null unless the node is a Kernel.
inline const KernelInfo* kernel_info(const Node& node) {
  const auto* kernel = node.as<kind::Kernel>();
  return kernel != nullptr ? kernel->info.get() : nullptr;
}

/// Null unless it is a Kernel of the family that owns this type.
template <class Config>
const Config* config_of(const Node& node) {
  const KernelInfo* info = kernel_info(node);
  return info != nullptr ? std::any_cast<Config>(&info->config) : nullptr;
}

/// A Kernel's operand, or null if it has no such port.
NodePtr operand_at(const Node& kernel, std::string_view port);

/// The places of the operands that the node takes in this way. None unless it is a Kernel.
std::vector<std::size_t> ports_for(const Node& node, Port::Use use);
bool has_port_for(const Node& node, Port::Use use);

/// Whether it is a Kernel that finds all its operands in memory, and so starts a group.
inline bool starts_group(const Node& node) {
  return node.is<kind::Kernel>() && !has_port_for(node, Port::Use::spliced) &&
         !has_port_for(node, Port::Use::summed);
}

}  // namespace warpfuse
