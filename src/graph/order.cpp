#include "graph/commuting.hpp"
#include "graph/kernel.hpp"
#include "graph/transform.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_map>

namespace warpfuse {
namespace {

bool makes_partial_sums(const NodePtr& node) { return has_port_for(*node, Port::Use::summed); }

/// The nodes that one root adds to a depth-first order.
struct OwnNodes {
  std::size_t next = 0;  // the first that has no place yet
  std::size_t end = 0;
  int waits = 0;  // for so many uses of earlier roots' nodes
  /// From here on, no other root goes first: it could end the kernel that partial sums would join.
  std::size_t unbroken = 0;
};

/// Draws, Materialize nodes, partial sums, and the outputs. Whatever reads partial sums comes last,
/// since that would end the kernel that makes them before it has done its work along the rows.
Nodes in_their_turns(Nodes outputs) {
  Nodes stages, partial_sums;
  NodeSet after_sums;
  const auto is_after_sums = [&](const NodePtr& node) { return after_sums.contains(node.get()); };
  const Nodes order = topological_order(outputs);
  for (const NodePtr& node : order) {
    if (serial_of(*node) >= 0) stages.push_back(node);
    if (makes_partial_sums(node)) partial_sums.push_back(node);
    if (makes_partial_sums(node) || std::ranges::any_of(node->operands, is_after_sums)) {
      after_sums.insert(node.get());
    }
  }
  std::ranges::stable_sort(stages, {}, [](const NodePtr& node) { return serial_of(*node); });
  std::ranges::stable_partition(outputs, std::not_fn(is_after_sums));
  outputs.insert(outputs.begin(), partial_sums.begin(), partial_sums.end());
  outputs.insert(outputs.begin(), stages.begin(), stages.end());
  if (const Nodes draws = draws_in(order); draws.size() > 1)
    outputs.insert(outputs.begin(), draws.begin(), draws.end());
  return outputs;
}

}  // namespace

Nodes running_order(const Nodes& outputs, const NodeSet& urgent) {
  const Nodes roots = in_their_turns(outputs);
  Nodes depth_first = topological_order(roots);
  if (roots.size() == 1) return depth_first;

  std::unordered_map<const Node*, std::size_t> places(depth_first.size());
  for (const NodePtr& node : depth_first) places.emplace(node.get(), places.size());
  std::vector<OwnNodes> shares;
  std::unordered_map<std::size_t, std::vector<std::size_t>> waiting;  // shares, by a node's place
  for (const NodePtr& root : roots) {
    OwnNodes own{shares.empty() ? 0 : shares.back().end, places[root.get()] + 1};
    if (own.end <= own.next) continue;
    own.unbroken = own.end;
    while (makes_partial_sums(root) && own.unbroken > own.next &&
           (own.unbroken == own.end ||
            depth_first[own.unbroken - 1]->is<kind::Map, kind::View, kind::Reshape>())) {
      --own.unbroken;
    }
    std::vector<std::size_t> needed;
    bool gains = false, is_urgent = urgent.contains(root.get());
    bool may_move = !root->is<kind::Materialize>();
    for (std::size_t place = own.next; place < own.end; ++place) {
      is_urgent &= depth_first[place]->is<kind::Map, kind::Reshape, kind::Constant>();
      // A scatter that runs last may update an argument in place.
      may_move &= !depth_first[place]->is<kind::Scatter>() && serial_of(*depth_first[place]) < 0;
      for (const NodePtr& operand : depth_first[place]->operands) {
        if (places[operand.get()] >= own.next) continue;
        needed.push_back(places[operand.get()]);
        gains |= operand->size() > 1;
        may_move &= !operand->is<kind::Materialize>() && !makes_partial_sums(operand);
      }
    }
    shares.push_back(own);
    if (!gains || !may_move) continue;
    shares.back().waits = static_cast<int>(needed.size());
    for (const std::size_t place : needed) {
      std::vector<std::size_t>& queue = waiting[place];
      queue.insert(is_urgent ? queue.begin() : queue.end(), shares.size() - 1);
    }
  }

  Nodes order;
  order.reserve(depth_first.size());
  for (std::size_t first = 0; first < shares.size(); ++first) {
    for (std::vector begun{first}; !begun.empty();) {
      OwnNodes& own = shares[begun.back()];
      if (own.next == own.end) {
        begun.pop_back();
        continue;
      }
      order.push_back(depth_first[own.next]);
      const auto found = waiting.find(own.next++);
      if (found == waiting.end()) continue;
      const int ahead = own.next >= own.unbroken && own.next < own.end ? 1 : 0;
      for (const std::size_t share : found->second | std::views::reverse) {
        if (--shares[share].waits == 0) begun.insert(begun.end() - ahead, share);
      }
    }
  }
  return order;
}

}  // namespace warpfuse
