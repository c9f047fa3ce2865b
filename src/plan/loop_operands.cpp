// What a loop's step makes for itself, and what is made once before the loop.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "gradient/reverse.hpp"
#include "graph/pads.hpp"
#include "math/promotion.hpp"
#include "plan/group.hpp"
#include "plan/rewrite.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The operands of which a step only gathers a part, such as its row.
NodeSet gathered_operands(const Node& loop) {
  NodeSet gathered, whole;
  for (const NodePtr& node : topological_order(loop.as<kind::Loop>()->step->outputs)) {
    for (const NodePtr& operand : node->operands) {
      const auto* input = operand->as<kind::Input>();
      const bool is_part = node->is<kind::Gather>() && node->size() < operand->size();
      if (input != nullptr) (is_part ? gathered : whole).insert(loop.operands[input->index].get());
    }
  }
  std::erase_if(gathered, [&](const Node* node) { return whole.contains(node); });
  return gathered;
}

NodeSet cheaper_than_reading(const Nodes& outputs, const NodeSet& gathered) {
  NodeSet cheap;
  std::unordered_map<const Node*, std::int64_t> reads;  // the elements of the largest array
  NodeSet of_codes;  // that array has bytes, as quantised weights do
  for (const NodePtr& node : topological_order(outputs)) {
    std::int64_t most = 0;
    for (const NodePtr& operand : node->operands) most = std::max(most, reads[operand.get()]);
    const bool decodes = most > 0 && std::ranges::all_of(node->operands, [&](const NodePtr& x) {
                           return reads[x.get()] < most || of_codes.contains(x.get());
                         });
    const bool spreads = node->is<kind::Map, kind::Concat>() &&
                         (most < node->size() || (decodes && node->dtype != bool_)) &&
                         (node->size() == 1 || own_work(*node) <= load_work);
    if (spreads || (node->is<kind::Concat, kind::Pad>() && gathered.contains(node.get())) ||
        node->is<kind::Constant, kind::Scalar, kind::Iota, kind::View, kind::Reshape>()) {
      cheap.insert(node.get());
    }
    reads[node.get()] = cheap.contains(node.get()) ? most : node->size();
    const bool has_bytes = itemsize(node->dtype) == 1 && node->dtype != bool_;
    if (cheap.contains(node.get()) ? decodes : has_bytes) of_codes.insert(node.get());
  }
  return cheap;
}

/// `x + zeros.at[i].add(v)` as `x.at[i].add(v)`, if `x` is a state. Gradients make such sums, and a
/// loop scatters into its state in place.
Nodes scattering_into(const Nodes& outputs, const NodeSet& states) {
  const Nodes order = topological_order(outputs);
  auto uses = use_counts(order, outputs);
  return transform(outputs, order, [&](const Node& old, const NodePtr& node) {
    for (int i = 0; i < 2 && is_map(old, Op::add) && itemsize(old.dtype) >= 4; ++i) {
      const Node *state = old.operands[i].get(), *term = old.operands[1 - i].get();
      const auto* how = term->as<kind::Scatter>();
      if (!states.contains(state) || uses[state] > 1 || how == nullptr || uses[term] > 1 ||
          how->update != Update::add || known_double(Expr(term->operands[0])) != 0) {
        continue;
      }
      Nodes operands = node->operands[1 - i]->operands;
      operands[0] = node->operands[i];
      return with_operands(node->operands[1 - i], operands);
    }
    return node;
  });
}

}  // namespace

Nodes with_shifts_inside(const Nodes& outputs) {
  bool is_changed = false;
  const auto is_stored_product = [](const Node& node) {
    return is_map(node, Op::multiply) && is_among(node.dtype, {float32, float64}) &&
           std::ranges::all_of(node.operands, &Node::is<kind::Input, kind::Scatter>);
  };
  const Nodes padded =
      transform(outputs, topological_order(outputs), [](const Node&, const NodePtr& node) {
        return node->is<kind::Concat>() ? find_pad(node) : node;
      });
  const Nodes found =
      transform(padded, topological_order(padded), [&](const Node&, const NodePtr& node) {
        if (!node->is<kind::Pad>() || !is_stored_product(*node->operands[0])) return node;
        const auto fill = node->operands.size() > 1 ? known_double(Expr(node->operands[1])) : 0.0;
        if (fill != 0 || std::signbit(*fill)) return node;
        Nodes factors = node->operands[0]->operands, operands = node->operands;
        for (NodePtr& factor : factors) {
          operands[0] = factor;
          factor = with_operands(node, operands);
        }
        is_changed = true;
        return make_node(kind::Map{Op::multiply}, node->dtype, node->shape, factors);
      });
  return is_changed ? found : outputs;
}

NodePtr with_fewer_operands(const Node& loop) {
  kind::Loop how = *loop.as<kind::Loop>();
  Nodes inputs = loop.operands;
  for (int i = 0; i < how.states; ++i) inputs[i] = variable(Expr(inputs[i])).node();
  Nodes outputs = applied({.outputs = without_marks(how.step->outputs)}, inputs);
  if (!how.is_checkpoint() && !how.stops)
    outputs = scattering_into(outputs, set_of(Exprs(inputs.begin(), inputs.begin() + how.states)));
  NodeSet cheap = cheaper_than_reading(outputs, gathered_operands(loop));
  if (how.is_checkpoint()) {  // all its work stays in it
    NodeSet ends;
    for (const NodePtr& node : topological_order(loop.operands)) ends.insert(node.get());
    const auto is_outside = [&](const Node& node) { return ends.contains(&node); };
    for (const NodePtr& node : topological_order(outputs, is_outside)) {
      if (!is_outside(*node)) cheap.insert(node.get());
    }
  }
  inputs.resize(how.states);
  how.step = std::make_shared<Graph>(enclose(outputs, inputs, cheap));
  std::ranges::copy_n(loop.operands.begin(), how.states, inputs.begin());
  return make_node(how, loop.dtype, loop.shape, inputs);
}

}  // namespace warpfuse
