#pragma once

#include <unordered_map>

#include "graph/kernel.hpp"
#include "step/layout.hpp"

namespace warpfuse {

/// Follows a graph, operands first, to find the nodes that are elementwise functions of a Kernel's
/// result, and could be computed in its epilogue.
class Epilogues {
 public:
  void add(const Node& node) {
    if (starts_group(node)) {
      if (kernel_info(node)->takes_epilogue) kernels_[&node] = &node;
      return;
    }
    std::optional<const Node*> kernel;
    for (const NodePtr& operand : node.operands) {
      const auto found = kernels_.find(operand.get());
      if (found != kernels_.end() && kernel != nullptr) kernel = found->second;
    }
    if (kernel) kernels_[&node] = node.is<kind::Map, kind::Reshape>() ? *kernel : nullptr;
  }

  /// The Kernel, or null.
  const Node* kernel_of(const NodePtr& node) const {
    const auto found = kernels_.find(node.get());
    return found == kernels_.end() ? nullptr : found->second;
  }
  bool depends_on_one(const NodePtr& node) const { return kernels_.contains(node.get()); }
  /// Whether the node only permutes the axes of such a node.
  bool permutes_one(const Node& node) const {
    return is_permutation(node) && kernel_of(node.operands[0]) != nullptr;
  }

 private:
  /// Null for a node that depends on a Kernel in some other way, as through a reduction.
  std::unordered_map<const Node*, const Node*> kernels_;
};

}  // namespace warpfuse
