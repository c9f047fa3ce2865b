#include "gradient/split.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "gradient/chain_fusion.hpp"
#include "gradient/custom.hpp"
#include "gradient/reverse.hpp"
#include "graph/commuting.hpp"
#include "graph/rounding.hpp"
#include "graph/transform.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Under all that only rearranges or renames it.
const Node* origin_of(const Node* node) {
  while (node->is<kind::View, kind::Reshape>() || is_mark(*node)) node = node->operands[0].get();
  return node;
}

/// What runs in the forward pass: of a custom rule, only its values and residuals.
Nodes forward_order(Nodes order, const Nodes& outputs) {
  NodeSet runs;
  for (const NodePtr& output : outputs) runs.insert(output.get());
  for (const NodePtr& node : order | std::views::reverse) {
    if (!runs.contains(node.get())) continue;
    const auto* custom = node->as<kind::Custom>();
    const std::size_t count =
        custom != nullptr ? custom->values + custom->residuals : node->operands.size();
    for (const NodePtr& operand : std::span(node->operands).first(count))
      runs.insert(operand.get());
  }
  std::erase_if(order, [&](const NodePtr& node) { return !runs.contains(node.get()); });
  return order;
}

/// The Composite, if this is one of its results as that leaves its custom rule. To keep it from
/// under the rule would keep the rule's other values too.
const Node* composite_of(const Node& node) {
  const auto* result = node.as<kind::Result>();
  if (result == nullptr || !node.operands[0]->is<kind::Custom>()) return nullptr;
  const Node& value = *CustomParts(*node.operands[0]).values[result->index];
  const Node* maker = value.is<kind::Result>() ? value.operands[0].get() : &value;
  return maker->is<kind::Composite>() ? maker : nullptr;
}

/// The values that cost no more to keep than to make again.
NodeSet worth_keeping(const Nodes& order, const Nodes& outputs) {
  NodeSet worth;
  std::unordered_map<const Node*, NodeSet> users;
  for (const NodePtr& output : outputs) worth.insert(output.get());
  for (const NodePtr& node : order) {
    for (const NodePtr& operand : node->operands) users[operand.get()].insert(node.get());
    std::span<const NodePtr> stored;
    if (node->is<kind::Matmul>()) stored = node->operands;
    if (node->is<kind::Attention>()) stored = std::span(node->operands).first(3);
    if (node->is<kind::Custom>()) stored = CustomParts(*node).residuals;
    for (const NodePtr& operand : stored) worth.insert(origin_of(operand.get()));
    if (node->is<kind::Input, kind::Draw, kind::Matmul, kind::Attention, kind::Reduce,
                 kind::Scatter, kind::Materialize>() ||
        is_opaque_result(*node) || composite_of(*node) != nullptr ||
        (node->is<kind::Composite>() && !node->shape.empty())) {
      worth.insert(node.get());
    }
  }
  // So is a value that reads several whole arrays and goes on to several places, as a skip
  // connection does. Without it, each layer would add up all those before.
  std::unordered_map<const Node*, const Node*> array_of;  // itself, if it reads several
  for (const NodePtr& node : order) {
    const Node* array = nullptr;
    for (const NodePtr& operand : node->operands) {
      const Node* its = array_of[operand.get()];
      if (its == nullptr || its->size() < node->size()) continue;
      array = array == nullptr || array == its ? its : node.get();
    }
    const bool mixes = array != nullptr && !worth.contains(array);
    if (mixes && is_map(*node, Op::add) && users[node.get()].size() > 1) worth.insert(node.get());
    array_of[node.get()] = worth.contains(node.get()) ? node.get() : array;
  }
  std::erase_if(
      worth, [](const Node* node) { return node->is<kind::Constant, kind::Scalar, kind::Iota>(); });
  return worth;
}

/// Attention's kernel writes heads within tokens, where the product that follows wants them.
bool swaps_heads(const Node& node) { return node.is<kind::Attention>() && node.shape.size() == 4; }

/// The form in which a value is kept, unless it is an input or output.
Expr packed_away(const NodePtr& node) {
  const Expr value(node);
  if (swaps_heads(*node)) return permute_dims(value, {0, 2, 1, 3});
  return node->is<kind::Reduce>() ? converted(value, compute_type(node->dtype)) : value;
}

Graph with_fused_gradients(Graph graph, const std::vector<bool>& wanted) {
  NodeSet variables;
  for (const NodePtr& node : topological_order(graph.outputs)) {
    const auto* input = node->as<kind::Input>();
    if (input != nullptr && wanted.at(input->index)) variables.insert(node.get());
  }
  graph.outputs = with_active_chains_fused(graph.outputs, variables);
  return graph;
}

NodePtr next_input(Graph& graph, const Spec& spec) {
  graph.inputs.push_back(spec);
  return make_node(kind::Input{static_cast<int>(graph.inputs.size()) - 1}, spec.dtype, spec.shape);
}

}  // namespace

Split::Key Split::key_of(const Node& node) {
  const auto* result = node.as<kind::Result>();
  return result != nullptr ? Key(node.operands[0].get(), result->index) : Key(&node, -1);
}

Split::Split(const Graph& traced, const std::vector<bool>& wanted)
    : forward(with_fused_gradients(traced, wanted)), own_outputs_(std::ssize(traced.outputs)) {
  const Graph graph = forward;
  const Nodes with_rules = canonical_order(graph.outputs);
  const Nodes order = forward_order(with_rules, graph.outputs);
  NodeSet variables;
  for (const NodePtr& node : with_rules) {
    if (!node->is<kind::Input>()) continue;
    inputs_.insert(node.get());
    if (!wanted.at(node->as<kind::Input>()->index)) continue;
    variables_.push_back(node);
    variables.insert(node.get());
  }
  const auto is_empty = [](const auto& array) { return element_count(array.shape) == 0; };
  if (std::ranges::any_of(graph.inputs, is_empty) ||
      std::ranges::any_of(graph.outputs, [&](const NodePtr& x) { return is_empty(*x); })) {
    for (int i = 0; i < std::ssize(wanted); ++i) {
      if (wanted[i]) zeroed_.push_back(i);
    }
  }
  const NodeSet active = active_nodes(with_rules, variables);
  const auto is_active = [&](const NodePtr& node) { return active.contains(node.get()); };
  for (const NodePtr& output : graph.outputs) {
    differentiable.push_back(is_active(output) || (is_float(output->dtype) && !zeroed_.empty()));
  }

  const NodeSet worth = worth_keeping(order, graph.outputs);
  const auto is_kept = [&](const Node& node) {
    const Node* owner = key_of(node).first;
    return worth.contains(&node) || inputs_.contains(&node) ||
           (owner->is<kind::Attention>() && worth.contains(owner));
  };
  Graph unused;
  std::vector<int> reached;
  Nodes residuals;
  const Nodes roots = flows(differentiable, unused, reached);
  Nodes ends = canonical_order(roots);
  std::erase_if(ends, [&](const NodePtr& node) { return !is_kept(*node); });
  for (const NodePtr& node : canonical_order(roots, ends)) {
    if (!is_kept(*node) || places_.contains(key_of(*node))) continue;
    if (keep(node))
      differentiable.push_back(is_float(node->dtype) && active.contains(key_of(*node).first));
  }
  // A second derivative goes back through a custom rule's residuals, where the first never went.
  for (const NodePtr& node : order) {
    if (!node->is<kind::Custom>() || !is_active(node)) continue;
    std::ranges::copy_if(CustomParts(*node).residuals, std::back_inserter(residuals), is_active);
  }
  const auto is_saved = [&](const Node& node) { return places_.contains(key_of(node)); };
  for (const NodePtr& node : topological_order(residuals)) {
    if (node->is<kind::Input, kind::Draw>() && !is_saved(*node) && keep(node))
      differentiable.push_back(false);
  }

  NodeSet stored;
  for (const NodePtr& output : forward.outputs) stored.insert(output.get());
  rounded_ = rounded_nodes(order, std::move(stored));
}

bool Split::keep(const NodePtr& node) {
  places_[key_of(*node)] = static_cast<int>(saved.size());
  const auto* input = node->as<kind::Input>();
  const auto own = std::span(forward.outputs).first(own_outputs_);
  const auto output = std::ranges::find(own, node);
  const bool is_new = input == nullptr && output == own.end();
  const std::size_t place = is_new ? forward.outputs.size() : output - own.begin();
  saved.push_back(input != nullptr ? input->index
                                   : static_cast<int>(forward.inputs.size() + place));
  const Expr value = is_new ? packed_away(node) : Expr(node);
  const Node* composite = composite_of(*node);
  kept.push_back({input != nullptr ? fmt::format("input {}", input->index)
                  : is_new         ? std::string(name(composite != nullptr ? *composite : *node))
                                   : fmt::format("output {}", place),
                  {value.shape(), value.dtype()},
                  is_new ? value.size() * itemsize(value.dtype()) : 0});
  if (is_new) forward.outputs.push_back(value.node());
  return is_new;
}

Nodes Split::flows(const std::vector<bool>& given, Graph& backward,
                   std::vector<int>& reached) const {
  Exprs outputs, cotangents;
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (!given[i]) continue;
    const NodePtr& output = forward.outputs.at(i);
    outputs.emplace_back(output);
    cotangents.emplace_back(next_input(backward, {output->shape, output->dtype}));
  }
  Nodes found;
  auto input = variables_.begin();
  for (const Gradient& flow :
       gradients(outputs, cotangents, Exprs(variables_.begin(), variables_.end()))) {
    const Node& of = **input++;
    if (!flow) continue;
    reached.push_back(of.as<kind::Input>()->index);
    found.push_back(flow->node());
  }
  for (const int i : zeroed_) {
    if (std::ranges::count(reached, i) > 0) continue;
    reached.push_back(i);
    found.push_back(zeros(forward.inputs[i].shape, cotangent_type(forward.inputs[i].dtype)).node());
  }
  return found;
}

Graph Split::backward(const std::vector<bool>& given, std::vector<int>& reached) const {
  Graph graph{.scalar_count = forward.scalar_count};
  Nodes inputs;
  inputs.reserve(kept.size());
  for (const KeptValue& value : kept) inputs.push_back(next_input(graph, value.spec));
  const Nodes roots = flows(given, graph, reached);
  const auto is_saved = [&](const Node& node) { return places_.contains(key_of(node)); };
  graph.outputs = transform(
      roots, topological_order(roots, is_saved), [&](const Node& old, const NodePtr& node) {
        if (!is_saved(old)) {
          if (inputs_.contains(&old)) fail("internal error: the backward pass lacks an input");
          // What is recomputed must be rounded as it was, to agree with the kept statistics.
          const bool rounds =
              rounded_.contains(&old) && old.is<kind::Map>() && !is_map(old, Op::alias);
          return rounds ? astype(Expr(node), old.dtype).node() : node;
        }
        const int place = places_.at(key_of(old));
        Expr value(inputs[place]);
        const bool is_packed = saved[place] >= std::ssize(forward.inputs) + own_outputs_;
        if (is_packed && swaps_heads(old)) value = permute_dims(value, {0, 2, 1, 3});
        return variable(converted(value, old.dtype)).node();
      });
  // A rank may run a backward pass alone, if that has no collectives.
  if (!forward.partners.empty() &&
      std::ranges::any_of(topological_order(graph.outputs), communicates)) {
    graph.partners = forward.partners;
  }
  return graph;
}

}  // namespace warpfuse
