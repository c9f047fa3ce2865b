// What a loop's step makes for itself, and what is made once before the loop.
#include <algorithm>
#include <unordered_map>

#include "gradient/reverse.hpp"
#include "plan/group.hpp"
#include "plan/rewrite.hpp"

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
  for (const NodePtr& node : topological_order(outputs)) {
    std::int64_t most = 0;
    for (const NodePtr& operand : node->operands) most = std::max(most, reads[operand.get()]);
    const bool spreads = node->is<kind::Map, kind::Concat>() && most < node->size() &&
                         (node->size() == 1 || own_work(*node) <= load_work);
    if (spreads || (node->is<kind::Concat, kind::Pad>() && gathered.contains(node.get())) ||
        node->is<kind::Constant, kind::Scalar, kind::Iota, kind::View, kind::Reshape>()) {
      cheap.insert(node.get());
    }
    reads[node.get()] = cheap.contains(node.get()) ? most : node->size();
  }
  return cheap;
}

}  // namespace

NodePtr with_fewer_operands(const Node& loop) {
  kind::Loop how = *loop.as<kind::Loop>();
  Nodes inputs = loop.operands;
  for (int i = 0; i < how.states; ++i) inputs[i] = variable(Expr(inputs[i])).node();
  const auto outputs = applied({.outputs = without_marks(how.step->outputs)}, inputs);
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
