#include "plan/storage.hpp"

#include <algorithm>

#include "kernels/epilogues.hpp"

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

bool share_work(const Nodes& slabs) {
  return slabs.size() >= least_slabs && slabs.size() <= most_slabs &&
         std::ranges::all_of(slabs, [](const NodePtr& slab) { return slab->shape[0] == 1; }) &&
         std::ranges::any_of(
             maps_behind(slabs.front()),
             [last = maps_behind(slabs.back())](const Node* node) { return last.contains(node); });
}

}  // namespace

std::vector<std::pair<NodePtr, Buffer>> slabs_of(const NodePtr& output, const Buffer& buffer,
                                                 const Epilogues& epilogues) {
  Nodes slabs;
  list_slabs(output, slabs);
  if (slabs.size() == 1) return {{output, buffer}};
  const Strides strides = *buffer.layout.strides_for(output->shape);
  const auto has_own_kernel = [&](const NodePtr& slab) {
    const Node& source = slab->is<kind::Reshape>() ? *slab->operands[0] : *slab;
    return (starts_group(source) || epilogues.kernel_of(slab) != nullptr) &&
           slab->shape[0] * strides[0] * itemsize(slab->dtype) % vector_bytes == 0;
  };
  if (!std::ranges::all_of(slabs, has_own_kernel) && !share_work(slabs)) return {{output, buffer}};
  std::vector<std::pair<NodePtr, Buffer>> placed;
  std::int64_t start = 0;
  for (const NodePtr& slab : slabs) {
    Buffer part = buffer;
    part.layout = Layout::of(slab->shape, strides, start * strides[0]);
    placed.emplace_back(slab, part);
    start += slab->shape[0];
  }
  return placed;
}

}  // namespace warpfuse
