#include "gradient/custom.hpp"

#include <algorithm>
#include <unordered_map>

#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {

CustomParts::CustomParts(const Node& node) : gradients(node.operands) {
  const auto& counts = *node.as<kind::Custom>();
  const auto next = [&](int count) {
    return std::exchange(gradients, gradients.subspan(count)).first(count);
  };
  values = next(counts.values);
  residuals = next(counts.residuals);
  arguments = next(counts.arguments);
  stand_ins = next(counts.values);
}

Exprs with_rule(const CustomForward& forward, const Exprs& arguments,
                const CustomBackward& backward) {
  // A stand-in depends on its value, so that every copy of the graph has its own.
  Exprs values, stand_ins;
  for (const Expr& value : forward.values) {
    values.push_back(asarray(value));
    stand_ins.push_back(
        variable(fixed(converted(value, cotangent_type(float_type(value.dtype()))))));
  }
  const std::int64_t serial = next_serial();
  Nodes operands;
  for (const Exprs& part :
       {values, forward.residuals, arguments, stand_ins, backward(forward.residuals, stand_ins)}) {
    for (const Expr& operand : part) operands.push_back(operand.raw_node());
  }
  const auto count = [](const Exprs& part) { return static_cast<int>(part.size()); };
  const NodePtr node =
      make_node(kind::Custom{count(values), count(forward.residuals), count(arguments), serial},
                float32, {}, std::move(operands));
  for (int i = 0; i < count(values); ++i) {
    if (!is_float(values[i].dtype())) continue;
    const kind::Result result{i, typing_of(values[i])};
    values[i] = Expr(make_node(result, values[i].dtype(), values[i].shape(), {node}));
  }
  return values;
}

Exprs closed_over(const Exprs& values, const Exprs& arguments) {
  const NodeSet ends = set_of(arguments);
  const Nodes order =
      topological_order(nodes_of(values), [&](const Node& node) { return ends.contains(&node); });
  const NodeSet inside = active_nodes(order, ends);
  NodeSet seen;
  Exprs found;
  const auto add = [&](NodePtr node) {
    while (node->is<kind::View, kind::Reshape>()) node = node->operands[0];
    if (is_float(node->dtype) && !node->is<kind::Constant>() && !inside.contains(node.get()) &&
        seen.insert(node.get()).second) {
      found.emplace_back(node);
    }
  };
  std::ranges::for_each(nodes_of(values), add);
  for (const NodePtr& node : order) {
    if (!inside.contains(node.get()) || ends.contains(node.get())) continue;
    std::ranges::for_each(differentiable_operands(*node), add);
  }
  return found;
}

std::vector<Gradient> custom_gradients(const Node& node, const ResultCotangents& cotangents,
                                       const std::vector<bool>& wanted) {
  const CustomParts parts(node);
  if (std::find(wanted.begin() + std::ssize(parts.gradients), wanted.end(), true) != wanted.end()) {
    fail(
        "custom_vjp: the rule gives no gradient for a value that needs one: the function closes "
        "over it, or is differentiated more than three times through a call to itself");
  }
  std::unordered_map<const Node*, NodePtr> given;
  for (int i = 0; const NodePtr& stand_in : parts.stand_ins) {
    const auto found = cotangents.find(i++);
    given[stand_in.get()] = found != cotangents.end()
                                ? found->second.node()
                                : constant(0.0, stand_in->dtype, stand_in->shape);
  }
  NodeSet ends;
  for (const auto part : {parts.residuals, parts.arguments, parts.stand_ins}) {
    for (const NodePtr& operand : part) ends.insert(operand.get());
  }
  const Nodes rule(parts.gradients.begin(), parts.gradients.end());
  const Nodes order =
      topological_order(rule, [&](const Node& each) { return ends.contains(&each); });
  // Collectives are due now, and not when the rule was traced. What they overlap moves with them.
  std::map<std::int64_t, std::int64_t> serials;
  if (std::ranges::any_of(order, communicates)) {
    for (const NodePtr& each : order) serials[serial_of(*each)];
    serials.erase(serials.begin(), serials.upper_bound(node.as<kind::Custom>()->serial));
    for (auto& [then, now] : serials) now = next_serial();
  }
  const Nodes applied = transform(rule, order, [&](const Node& old, const NodePtr& rebuilt) {
    if (serials.contains(serial_of(old))) return with_serial(*rebuilt, serials[serial_of(old)]);
    const auto found = given.find(&old);
    // Still an alias, so that the views around it are put in order with the other marks.
    return found == given.end() ? rebuilt : variable(Expr(found->second)).node();
  });
  std::vector<Gradient> flows;
  flows.reserve(applied.size());
  for (const NodePtr& flow : applied) flows.emplace_back(flow);
  return flows;
}

}  // namespace warpfuse
