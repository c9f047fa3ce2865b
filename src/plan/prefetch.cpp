// A product cannot read a loop's slice where it lies, and would wait for a launch that copies it.
// So the step before makes that copy, which nothing there waits for.
#include <algorithm>

#include "graph/transform.hpp"
#include "math/loops.hpp"
#include "plan/passes.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

/// A larger copy is too much to ride with another kernel.
constexpr std::int64_t most_prefetched_bytes = 1 << 19;

/// The Gathers that products read, and that need no state but the `counter`.
Nodes slices_for_products(const kind::Loop& loop, const Nodes& order, const Node& counter) {
  NodeSet waiting, read;
  const auto waits = [&](const NodePtr& node) { return waiting.contains(node.get()); };
  for (const NodePtr& node : order) {
    const auto* input = node->as<kind::Input>();
    const bool is_state = input != nullptr && input->index < loop.states && node.get() != &counter;
    const bool is_cheap =
        node->operands.empty() ||
        node->is<kind::Map, kind::View, kind::Reshape, kind::Concat, kind::Pad, kind::Gather>();
    if (is_state || !is_cheap || std::ranges::any_of(node->operands, waits))
      waiting.insert(node.get());
    if (!node->is<kind::Matmul>()) continue;
    for (const NodePtr& operand : node->operands) read.insert(view_source(operand.get()));
  }
  Nodes slices = order;
  std::erase_if(slices, [&](const NodePtr& node) {
    return !node->is<kind::Gather>() || !read.contains(node.get()) || waits(node) ||
           node->size() * itemsize(node->dtype) > most_prefetched_bytes;
  });
  return slices;
}

}  // namespace

std::optional<Prefetching> with_prefetches(const Node& node) {
  const auto& loop = *node.as<kind::Loop>();
  const Nodes order = topological_order(loop.step->outputs);
  const auto counter = std::ranges::find(order, Kind(kind::Input{loop.states - 1}), &Node::kind);
  if (loop.stops || loop.count < 3 || counter == order.end()) return {};
  const Progressions known = progressions(node);
  const auto numbers = known.find(counter->get());
  if (numbers == known.end() || numbers->second.start != 0 || numbers->second.stride != 1)
    return {};
  const Nodes slices = slices_for_products(loop, order, **counter);
  if (slices.empty()) return {};

  Prefetching found{loop, {.inputs = loop.step->inputs, .outputs = slices}};
  Graph step;
  Replacements states;
  for (const NodePtr& slice : slices) {
    const kind::Input input{static_cast<int>(step.inputs.size())};
    states[slice.get()] = make_node(input, slice->dtype, slice->shape);
    step.inputs.push_back({slice->shape, slice->dtype});
  }
  Nodes inputs;
  for (const Spec& spec : loop.step->inputs) {
    const kind::Input input{static_cast<int>(step.inputs.size())};
    inputs.push_back(make_node(input, spec.dtype, spec.shape));
    step.inputs.push_back(spec);
  }
  const Nodes own = transform(loop.step->outputs, order, [&](const Node& old, const NodePtr& made) {
    if (const auto* input = old.as<kind::Input>()) return inputs[input->index];
    return states.contains(&old) ? states[&old] : made;
  });
  // The last step copies its own slice again.
  NodePtr& number = inputs[loop.states - 1];
  number = (loop.reverse ? maximum(Expr(number), 1) - 1 : minimum(Expr(number), loop.count - 2) + 1)
               .node();
  step.outputs = applied(found.first, inputs);
  step.outputs.insert(step.outputs.end(), own.begin(), own.end());
  found.loop.states += static_cast<int>(slices.size());
  found.loop.step = std::make_shared<Graph>(std::move(step));
  return found;
}

}  // namespace warpfuse
