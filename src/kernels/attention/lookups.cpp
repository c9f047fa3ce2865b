#include "kernels/attention/lookups.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The Parameters of a rule that stand for `wanted` inputs.
NodeSet wanted_parameters(const Nodes& order, const AttentionRules& rules,
                          const std::vector<bool>& wanted) {
  NodeSet found;
  for (const NodePtr& node : order) {
    const auto* given = node->as<kind::Parameter>();
    if (given != nullptr && given->index >= parameter::captured &&
        wanted[given->index - parameter::captured + rules.first_captured()]) {
      found.insert(node.get());
    }
  }
  return found;
}

/// Whether a rule stays the same when the query and the key move on together. Whether the score is
/// visible does not count: it only guards the index.
bool depends_on_distance(const NodePtr& rule) {
  std::unordered_map<const Node*, int> moves;  // by how much, for one step
  for (const NodePtr& node : topological_order({rule})) {
    const auto of = [&](int operand) { return moves[node->operands[operand].get()]; };
    int move = 0;
    if (const auto* given = node->as<kind::Parameter>()) {
      move = given->index == parameter::query || given->index == parameter::key ? 1 : 0;
    } else if (is_integer(node->dtype) && (is_map(*node, Op::add) || is_map(*node, Op::subtract))) {
      move = is_map(*node, Op::add) ? of(0) + of(1) : of(0) - of(1);
    } else if (std::ranges::any_of(node->operands,
                                   [&](const NodePtr& x) { return moves[x.get()] != 0; })) {
      return false;
    }
    if (std::abs(move) > 1 << 20) return false;
    moves[node.get()] = move;
  }
  return moves[rule.get()] == 0;
}

}  // namespace

std::optional<std::vector<Lookup>> find_lookups(const AttentionGradientParts& parts,
                                                const std::vector<bool>& wanted, const Shape& space,
                                                bool deterministic) {
  const AttentionRules& rules = parts.rules;
  if (rules.weight && !wanted_parameters(topological_order({rules.weight}), rules, wanted).empty())
    return {};
  std::vector<Lookup> lookups;
  if (!rules.score) return lookups;
  const Nodes order = topological_order({rules.score});
  const NodeSet active = active_nodes(order, wanted_parameters(order, rules, wanted));
  std::int64_t largest = 0;
  for (std::size_t i = rules.first_captured(); i < wanted.size(); ++i) {
    if (wanted[i]) largest = std::max(largest, parts.inputs[i]->size());
  }

  NodeSet reached{rules.score.get()};
  for (const NodePtr& node : order | std::views::reverse) {
    if (!reached.contains(node.get()) || !active.contains(node.get())) continue;
    if (node->is<kind::Map>()) {
      for (const NodePtr& operand : node->operands) reached.insert(operand.get());
      continue;
    }
    if (depends_on(node, parameter::score)) return {};
    const auto [batch, heads, queries, keys] = std::array{space[0], space[1], space[2], space[3]};
    if (!depends_on(node, parameter::query)) {
      lookups.push_back({node, Pass::by_key, {batch, heads, 1, keys}});
    } else if (!depends_on(node, parameter::key)) {
      lookups.push_back({node, Pass::by_query, {batch, heads, queries, 1}});
    } else if (depends_on_distance(node)) {
      if (deterministic) return {};
      lookups.push_back({node, Pass::by_distance, {batch, heads, 1, queries + keys - 1}});
    } else {
      const Shape sums{depends_on(node, parameter::batch) ? batch : 1,
                       depends_on(node, parameter::head) ? heads : 1, queries, round_up(keys, 2)};
      const bool shared = sums[0] * sums[1] < batch * heads;
      if (element_count(sums) > 4 * largest || (shared && deterministic)) return {};
      lookups.push_back({node, Pass::by_score, sums});
    }
  }
  return lookups;
}

NodePtr slope_of(const NodePtr& score, const NodePtr& by) {
  return converted(gradients({Expr(score)}, {1.0}, {Expr(by)})[0].value_or(0.0), float32).node();
}

std::vector<Gradient> captured_gradients(const AttentionGradientParts& parts,
                                         const std::vector<bool>& wanted, const Shape& space,
                                         const std::vector<Lookup>& lookups, const Exprs& sums) {
  Nodes inputs(parts.inputs.begin(), parts.inputs.end());
  const Exprs variables = make_variables(inputs, wanted);
  Exprs values, cotangents;
  for (const Lookup& lookup : lookups) {
    Expr total = sums[values.size()];
    RuleArguments at = every_position(space);
    if (lookup.pass == Pass::by_score) total = total(ellipsis, Slice{0, space[3]});
    if (lookup.pass == Pass::by_distance) {
      const Expr distance = coordinates(3, lookup.sums[3]) - (space[2] - 1);
      at[parameter::query] = maximum(-distance, 0).node();
      at[parameter::key] = maximum(distance, 0).node();
    }
    // Where every score was hidden, the index may be out of range, and the sum is zero.
    at[parameter::visible] = (total != 0).node();
    const Expr value =
        apply_rule(lookup.rule, at, std::span(inputs).subspan(parts.rules.first_captured()));
    values.push_back(broadcast_to(widened(value), total.shape()));
    cotangents.push_back(total);
  }
  std::vector<Gradient> found = gradients(values, cotangents, variables);
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (wanted[i] && !found[i])
      found[i] = zeros(inputs[i]->shape, cotangent_type(inputs[i]->dtype));
  }
  return found;
}

}  // namespace warpfuse
