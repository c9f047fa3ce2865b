#include "graph/transform.hpp"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "graph/views.hpp"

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
    const OriginScope scope(node->origin);
    images[node.get()] = rule(*node, with_operands(node, images_of(node->operands)));
  }
  return images_of(roots);
}

Nodes replaced(const Nodes& roots, const Replacements& replacements, const NodeSet& ends) {
  if (replacements.empty()) return roots;
  Replacements images;
  const auto images_of = [&](Nodes nodes) {
    for (NodePtr& node : nodes) node = images.at(node.get());
    return nodes;
  };
  const auto is_done = [&](const NodePtr& node) { return images.contains(node.get()); };
  for (Nodes pending = roots; !pending.empty();) {
    const NodePtr node = pending.back();
    if (ends.contains(node.get())) images[node.get()] = node;
    const auto other = replacements.find(node.get());
    const Nodes sources = other != replacements.end() ? Nodes{other->second} : node->operands;
    if (is_done(node)) {
      pending.pop_back();
    } else if (!std::ranges::all_of(sources, is_done)) {
      std::ranges::remove_copy_if(sources, std::back_inserter(pending), is_done);
    } else if (other != replacements.end()) {
      images[node.get()] = images_of(sources)[0];
    } else {
      const NodePtr rebuilt = with_operands(node, images_of(sources));
      const OriginScope scope(node->origin);
      images[node.get()] = rebuilt == node ? node : with_views_merged(rebuilt);
    }
  }
  return images_of(roots);
}

std::unordered_map<const Node*, int> use_counts(const Nodes& order, const Nodes& outputs) {
  std::unordered_map<const Node*, int> uses;
  for (const NodePtr& output : outputs) ++uses[output.get()];
  for (const NodePtr& node : order) {
    for (const NodePtr& operand : node->operands) ++uses[operand.get()];
  }
  return uses;
}

Graph enclose(const Nodes& outputs, Nodes& inputs, const NodeSet& repeats) {
  NodeSet given;
  for (const NodePtr& input : inputs) given.insert(input.get());
  NodeSet inside = given;
  const auto is_inside = [&](const NodePtr& node) { return inside.contains(node.get()); };
  const Nodes all = topological_order(outputs);
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    for (const NodePtr& node : all) {
      if (std::ranges::none_of(node->operands, is_inside)) continue;
      inside.insert(node.get());
      // A rule's stand-ins for cotangents stay with it, even that of a value which is outside.
      const auto* rule = node->as<kind::Custom>();
      for (int i = 0; rule != nullptr && i < rule->values; ++i) {
        const int first = rule->values + rule->residuals + rule->arguments;
        has_grown |= inside.insert(node->operands[first + i].get()).second;
      }
    }
  }
  const auto is_input = [&](const Node& node) {
    return given.contains(&node) ||
           !(inside.contains(&node) || repeats.contains(&node) || node.is<kind::Constant>());
  };
  const Nodes order = topological_order(outputs, is_input);
  for (const NodePtr& node : order) {
    if (is_input(*node) && !is_inside(node)) inputs.push_back(node);
  }

  Graph graph;
  for (const NodePtr& input : inputs) graph.inputs.push_back({input->shape, input->dtype});
  graph.outputs = transform(outputs, order, [&](const Node& old, const NodePtr& node) {
    if (!is_input(old)) return node;
    const auto index = std::ranges::find(inputs, &old, &NodePtr::get) - inputs.begin();
    return make_node(kind::Input{static_cast<int>(index)}, old.dtype, old.shape);
  });
  return graph;
}

Nodes applied(const Graph& graph, const Nodes& inputs) {
  return transform(graph.outputs, topological_order(graph.outputs),
                   [&](const Node& old, const NodePtr& node) {
                     if (const auto* input = old.as<kind::Input>()) return inputs[input->index];
                     return with_views_merged(node);
                   });
}

}  // namespace warpfuse
