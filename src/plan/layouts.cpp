// How intermediates lie in memory.
#include <ranges>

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

/// A reduction along rows reads no tiles, so an array that lies across the others, as in
/// `layer_norm(x + y.mT)`, would come element by element. Returns the views to store for it.
NodeSet transposed_for_rows(const Storage& storage) {
  const auto lies_across = [&](const NodePtr& node) {
    return densest_step(storage.memory_orders.of(*node)) != 1;
  };
  const auto is_whole = [](const NodePtr& node) {
    return view_source(node.get())->size() >= node->size();
  };
  NodeSet feeds_rows, views;
  for (const NodePtr& node : storage.order | std::views::reverse) {
    const bool reduces_rows = node->is<kind::Reduce>() && node->shape.back() == 1 &&
                              node->operands[0]->shape.back() > 1 &&
                              node->operands[0]->size() >= min_staged_points &&
                              !lies_across(node->operands[0]);
    if (!reduces_rows && (!feeds_rows.contains(node.get()) || storage.stored.contains(node.get())))
      continue;
    if (node->is<kind::View>() && is_whole(node) && lies_across(node)) views.insert(node.get());
    if (!reduces_rows && !node->is<kind::Map, kind::Reshape, kind::Concat>()) continue;
    for (const NodePtr& operand : node->operands) feeds_rows.insert(operand.get());
  }
  return views;
}

}  // namespace

void choose_layouts(Storage& storage) {
  follow_memory_orders(storage);
  if (const NodeSet views = transposed_for_rows(storage); !views.empty()) {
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
