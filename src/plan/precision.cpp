#include "plan/precision.hpp"

#include <ranges>
#include <unordered_map>

#include "plan/rewrite.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Whether the least error in an operand can change the result entirely: at a step, or at the edge
/// of a domain where operands often lie. A loop may hide either.
bool magnifies_errors(const Node& node) {
  const auto* map = node.as<kind::Map>();
  if (map == nullptr) return node.is<kind::Loop>();
  return is_among(
      map->op, {Op::floor, Op::ceil, Op::trunc, Op::round, Op::sign, Op::copysign, Op::floor_divide,
                Op::remainder, Op::atan2, Op::pow, Op::asin, Op::acos, Op::acosh, Op::atanh});
}

}  // namespace

NodeSet approximate_nodes(const std::vector<NodePtr>& order, const NodeSet& outputs,
                          const NodeSet& rounded) {
  NodeSet approximate(order.size());
  NodeSet exact = outputs;
  for (const NodePtr& node : order | std::views::reverse) {
    const bool shows = compute_type(node->dtype) != float32 || exact.contains(node.get());
    const bool hides = rounded.contains(node.get()) || !shows;
    if (hides) approximate.insert(node.get());
    if (!hides || magnifies_errors(*node)) {
      for (const NodePtr& operand : node->operands) exact.insert(operand.get());
    }
  }
  return approximate;
}

std::vector<NodePtr> contract(const std::vector<NodePtr>& outputs) {
  const std::vector<NodePtr> order = topological_order(outputs);
  NodeSet results;
  std::unordered_map<const Node*, int> uses(order.size());
  for (const NodePtr& output : outputs) results.insert(output.get());
  for (const NodePtr& node : order) {
    for (const NodePtr& operand : node->operands) ++uses[operand.get()];
  }
  const NodeSet rounded = rounded_nodes(order, results);
  const NodeSet approximate = approximate_nodes(order, results, rounded);

  return transform(outputs, order, [&](const Node& old, const NodePtr& node) {
    if (!old.is<kind::Map>() || !approximate.contains(&old)) return node;
    const auto fuses = [&](const NodePtr& part, Op op) {
      return is_map(*part, op) && uses[part.get()] == 1 && !rounded.contains(part.get()) &&
             !results.contains(part.get());
    };
    const auto map = [&](Op op, std::vector<NodePtr> operands) {
      return make_node(kind::Map{op}, node->dtype, node->shape, std::move(operands));
    };
    const std::vector<NodePtr>& x = node->operands;
    for (const int i : {0, 1}) {
      const bool subtracts = is_map(old, Op::subtract);
      if ((is_map(old, Op::add) || subtracts) && fuses(old.operands[i], Op::multiply)) {
        std::vector operands{x[i]->operands[0], x[i]->operands[1], x[1 - i]};
        NodePtr& negated = operands[i == 0 ? 2 : 0];
        if (subtracts) negated = map(Op::negative, {negated});
        return map(Op::multiply_add, operands);
      }
      if (is_map(old, Op::divide) && fuses(old.operands[1], Op::add) &&
          old.operands[1]->operands[i]->kind == Kind(kind::Constant{1.0}) &&
          fuses(old.operands[1]->operands[1 - i], Op::exp)) {
        return map(Op::logistic, {x[0], x[1]->operands[1 - i]->operands[0]});
      }
    }
    return node;
  });
}

}  // namespace warpfuse
