// How intermediates lie in memory.
#include <ranges>

#include "graph/kernel.hpp"
#include "plan/storage.hpp"

namespace warpfuse {
namespace {

void follow_memory_orders(Storage& storage) {
  storage.memory_orders = {};
  for (const NodePtr& node : storage.order) {
    if (storage.stored.contains(node.get()) || node->is<kind::Input>()) {
      const Layout settled = storage.planned(node.get()).layout;
      storage.memory_orders.add(*node, &settled);
      continue;
    }
    storage.memory_orders.add(*node);
  }
}

/// A reduction reads no tiles, so an array that lies across its others, as in
/// `layer_norm(x + y.mT)`, would come element by element. Returns the views to store for it.
NodeSet transposed_for_reductions(const Storage& storage) {
  enum Source : std::uint8_t { row_major = 1, across = 2, both = 3 };
  const auto passes_on = [&](const NodePtr& node) {
    return node->is<kind::Map, kind::Reshape, kind::Concat>() &&
           !storage.stored.contains(node.get());
  };
  std::unordered_map<const Node*, int> sources;  // the whole arrays that each is made of
  for (const NodePtr& node : storage.order) {
    if (node->size() < min_staged_points) continue;
    int& own = sources[node.get()];
    const Node* source = view_source(node.get());
    if (passes_on(node)) {
      for (const NodePtr& operand : node->operands) own |= sources[operand.get()];
    } else if (source->size() >= node->size() && !source->is<kind::Constant, kind::Iota>()) {
      own = densest_step(storage.memory_orders.of(*node)) == 1 ? row_major : across;
    }
  }
  NodeSet wanted, views;
  for (const NodePtr& node : storage.order | std::views::reverse) {
    const bool is_wanted = wanted.contains(node.get());
    if (is_wanted && node->is<kind::View>() && sources[node.get()] == across)
      views.insert(node.get());
    const bool reduces = node->is<kind::Reduce>() || has_port_for(*node, Port::Use::summed);
    if (reduces ? sources[node->operands[0].get()] == both : is_wanted && passes_on(node)) {
      for (const NodePtr& operand : node->operands) wanted.insert(operand.get());
    }
  }
  return views;
}

}  // namespace

void choose_layouts(Storage& storage) {
  follow_memory_orders(storage);
  if (const NodeSet views = transposed_for_reductions(storage); !views.empty()) {
    storage.stored.insert(views.begin(), views.end());
    follow_memory_orders(storage);
  }
  for (const NodePtr& node : storage.order) {
    if (storage.stored.contains(node.get()) || node->is<kind::Input>()) continue;
    if (Layout layout = storage.memory_orders.of(*node); layout.lengths.size() > 1)
      storage.layouts[node.get()] = std::move(layout);
  }
}

}  // namespace warpfuse
