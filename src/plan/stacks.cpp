#include "plan/storage.hpp"

#include <algorithm>

namespace warpfuse {
namespace {

constexpr std::size_t least_slabs = 3;
constexpr std::size_t most_slabs = 32;

void list_slabs(const NodePtr& node, Nodes& slabs) {
  if (node->kind != Kind(kind::Concat{0})) return slabs.push_back(node);
  for (const NodePtr& part : node->operands) list_slabs(part, slabs);
}

/// The maps over whole slabs that lead to this one.
NodeSet maps_behind(const NodePtr& slab) {
  NodeSet maps;
  const auto is_end = [](const Node& node) { return !node.is<kind::Map, kind::Reshape>(); };
  for (const NodePtr& node : topological_order({slab}, is_end)) {
    if (node->is<kind::Map>() && node->size() == slab->size()) maps.insert(node.get());
  }
  return maps;
}

}  // namespace

std::vector<std::pair<NodePtr, Buffer>> slabs_of(const NodePtr& output, const Buffer& buffer) {
  Nodes slabs;
  list_slabs(output, slabs);
  if (slabs.size() < least_slabs || slabs.size() > most_slabs ||
      std::ssize(slabs) != output->shape[0] ||
      std::ranges::none_of(
          maps_behind(slabs.front()),
          [last = maps_behind(slabs.back())](const Node* node) { return last.contains(node); })) {
    return {{output, buffer}};
  }
  const Strides strides = *buffer.layout.strides_for(output->shape);
  std::vector<std::pair<NodePtr, Buffer>> placed;
  for (const NodePtr& slab : slabs) {
    Buffer part = buffer;
    part.layout = Layout::of(slab->shape, strides, std::ssize(placed) * strides[0]);
    placed.emplace_back(slab, part);
  }
  return placed;
}

}  // namespace warpfuse
