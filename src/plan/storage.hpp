// What must lie in memory however the graph is cut, with copies where a value needs a second home.
#pragma once

#include <unordered_map>

#include "graph/rounding.hpp"
#include "step/memory_order.hpp"

namespace warpfuse {

struct Storage {
  Nodes order;     // the graph with its copies, operands first
  NodeSet stored;  // outputs, what products read, and what scatters update
  NodeSet last;    // copies to outputs that must wait until all inputs are read
  std::unordered_map<const Node*, Buffer> arguments;  // the nodes that lie in inputs and outputs
  std::unordered_map<const Node*, Layout> layouts;    // of intermediates, if not row-major
  std::unordered_map<const Node*, const Node*> overwritten_by;  // the last to update each
  MemoryOrders memory_orders;

  /// How a node would lie if it were stored in its own type. An intermediate has no address yet.
  Buffer planned(const Node* node) const;
  /// The node whose buffer this one uses.
  const Node* owner(const Node* node) const {
    const auto found = overwritten_by.find(node);
    return found == overwritten_by.end() ? node : found->second;
  }
};

/// An output that is `delayed` is computed in the workspace, and copied at the very end.
Storage assign_storage(const Nodes& outputs, const Signature& signature, const Slots& slots,
                       const std::vector<bool>& delayed);

/// Fewer points are not worth a launch that only transposes them.
constexpr std::int64_t min_staged_points = 1 << 18;

/// Where nothing asks for a layout, an intermediate lies as its sources do.
void choose_layouts(Storage& storage);

class Epilogues;

/// An output as the arrays to write. That is the output itself, unless it joins slabs along its
/// first axis: products, which then need no copy; or a few that share work, as a lattice's
/// populations do. One thread then makes a point of every slab.
std::vector<std::pair<NodePtr, Buffer>> slabs_of(const NodePtr& output, const Buffer& buffer,
                                                 const Epilogues& epilogues);

}  // namespace warpfuse
