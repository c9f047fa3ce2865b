#include "graph/transform.hpp"

#include <unordered_map>

namespace warpfuse {

Nodes transform(const Nodes& roots, const Nodes& order,
                const std::function<NodePtr(const Node&, NodePtr)>& rule) {
  std::unordered_map<const Node*, NodePtr> images(order.size());
  const auto images_of = [&](Nodes nodes) {
    for (NodePtr& node : nodes) {
      if (const auto found = images.find(node.get()); found != images.end()) node = found->second;
    }
    return nodes;
  };
  for (const NodePtr& node : order) {
    Nodes operands = images_of(node->operands);
    images[node.get()] =
        rule(*node, operands == node->operands
                        ? node
                        : make_node(node->kind, node->dtype, node->shape, std::move(operands)));
  }
  return images_of(roots);
}

}  // namespace warpfuse
