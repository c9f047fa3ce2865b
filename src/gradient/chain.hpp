// A chain is a product, then maps and reductions along its rows, and then a product that sums those
// rows away. Attention is one, and so is a two-layer MLP. This restates one as an Attention node.
#pragma once

#include <unordered_map>

#include "graph/node.hpp"

namespace warpfuse {

using Users = std::unordered_map<const Node*, Nodes>;  // an output has a null one

struct Chain {
  const Node* first = nullptr;  // the two products
  const Node* second = nullptr;
  NodePtr attention;
  /// The second product, or its quotient by the rows' totals; and the same by way of `attention`.
  std::pair<const Node*, NodePtr> result;
  /// The same for a softmax's weights, if anything else reads them.
  std::pair<const Node*, NodePtr> weights;
};

/// Whether the node is a product of a kind that a kernel could run.
bool may_end_chain(const Node& node);

/// Those that end in this node, and that a kernel could run.
std::vector<Chain> chains_into(const NodePtr& second, const Users& users);

}  // namespace warpfuse
