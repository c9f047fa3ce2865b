#include "gradient/composite.hpp"

#include <algorithm>
#include <unordered_map>

#include "graph/transform.hpp"

namespace warpfuse {

std::vector<Gradient> gradients_by_definition(const Node& node, const ResultCotangents& cotangents,
                                              const std::vector<bool>& wanted,
                                              Nodes (*define)(const Node&)) {
  Node copy = node;
  const Exprs variables = make_variables(copy.operands, wanted);
  const Nodes results = define(copy);
  Exprs outputs, flows;
  for (const auto& [index, cotangent] : cotangents) {
    outputs.emplace_back(results[index]);
    flows.push_back(cotangent);
  }
  return gradients(outputs, flows, variables);
}

Nodes expand_composites(const Nodes& outputs, const std::function<Nodes(const Node&)>& results_of) {
  if (std::ranges::none_of(topological_order(outputs), &Node::is<kind::Composite>)) return outputs;
  const Nodes unmarked = without_marks(outputs);
  std::unordered_map<const Node*, Nodes> results;
  return without_marks(
      transform(unmarked, topological_order(unmarked), [&](const Node& old, const NodePtr& node) {
        if (old.is<kind::Composite>()) results[&old] = results_of(*node);
        const auto* result = old.as<kind::Result>();
        const auto found = results.find(result != nullptr ? old.operands[0].get() : &old);
        if (found == results.end() || found->second.empty()) return node;
        if (result == nullptr && old.shape.empty()) return node;
        // As a mark, so that the views on either side of it are merged.
        return variable(Expr(found->second[result != nullptr ? result->index : 0])).node();
      }));
}

}  // namespace warpfuse
