#include "kernels/attention/operands.hpp"

#include <algorithm>
#include <numeric>

#include "graph/checks.hpp"
#include "graph/views.hpp"
#include "nn/attention_definition.hpp"

namespace warpfuse {
namespace {

constexpr int max_head_size = 256;
constexpr std::size_t max_rule_nodes = 128;

/// Whether the rule is scalar code of a size that fits beside the softmax.
bool fits_kernel(const NodePtr& rule) {
  if (!rule) return true;
  const std::vector<NodePtr> nodes = topological_order({rule});
  return nodes.size() <= max_rule_nodes && std::ranges::none_of(nodes, [](const NodePtr& node) {
           return node->is<kind::Reduce>() ||
                  (node->size() > 1 && depends_on(node, parameter::score));
         });
}

/// `product * scale + bias` as one multiply-add. The tensor cores' sum has no last bit to keep.
NodePtr with_scale_fused(const NodePtr& score) {
  if (!score || !(is_map(*score, Op::add) || is_map(*score, Op::subtract))) return score;
  for (const int i : {0, 1}) {
    const Node& scaled = *score->operands[i];
    Expr bias(score->operands[1 - i]);
    if (!is_map(scaled, Op::multiply) || (i == 1 && is_map(*score, Op::subtract)) ||
        scaled.operands[0]->kind != Kind(kind::Parameter{parameter::score}) ||
        depends_on(bias.node(), parameter::score)) {
      continue;
    }
    if (is_map(*score, Op::subtract)) bias = -bias;
    return make_node(kind::Map{Op::multiply_add}, score->dtype, score->shape,
                     {scaled.operands[0], scaled.operands[1], bias.node()});
  }
  return score;
}

}  // namespace

void add_rules(const AttentionRules& rules, std::span<const NodePtr> inputs, const TileGrid& grid,
               std::vector<NodePtr>& operands, const NodePtr& slope) {
  const auto captured = inputs.subspan(rules.first_captured());
  operands.resize(fused::operand_count);
  const Expr scores(make_node(kind::Parameter{}, float32, grid.space));
  RuleArguments at = every_position(grid.space);
  at[parameter::score] = scores.node();
  const auto applied = [&](const NodePtr& rule, const Expr& otherwise) {
    return rule ? apply_rule(rule, at, captured) : otherwise;
  };
  const auto set = [&](int which, const Expr& value) {
    operands[which] = broadcast(value.node(), grid.space);
  };

  at[parameter::visible] = constant(std::int64_t{1}, bool_, {1, 1, 1, 1});
  const NodePtr score = with_scale_fused(rules.score);
  set(fused::score, applied(score, scores));
  set(fused::slope, applied(slope, 0));
  const Expr visible = applied(rules.mask, Expr(at[parameter::visible]));
  at[parameter::visible] = visible.node();
  set(fused::visible, visible);
  set(fused::partial_score, applied(score, scores));
  set(fused::partial_slope, applied(slope, 0));
  set(fused::weight, rules.weight ? scores * applied(rules.weight, 1) : scores);
  const TileGrid each_key{grid.space, grid.space[2], 1, !rules.paged, grid.lengths};
  set(fused::key_is_seen, rules.mask ? tile_states(rules.mask, captured, each_key) > 0 : true);
  set(fused::tile_state, rules.mask ? tile_states(rules.mask, captured, grid) : 2);
  for (const int which : {fused::page, fused::length, fused::query_end}) set(which, 0);
  set(fused::value_scale, 1);
  if (!rules.paged) return;

  const Expr b(at[parameter::batch]);
  const Expr listed = Expr(inputs[3]).at(b, Expr(at[parameter::key])).get(IndexMode::clip);
  set(fused::page, checked_below(inputs[1]->shape[0], listed, OutOfRange::page));
  set(fused::length, Expr(inputs[4])[b]);
  set(fused::query_end, Expr(inputs[5])[b]);
  set(fused::value_scale,
      scale_of_head(Expr(inputs[value_scale_operand]), Expr(at[parameter::head]), grid.space[1]));
}

bool family_takes(const Sizes& sizes, const Expr& q, const Expr& k, const AttentionRules& rules,
                  const Gpu& gpu) {
  // The kernel counts in 32 bits.
  const double scores =
      std::reduce(sizes.space.begin(), sizes.space.end(), 1.0, std::multiplies<double>());
  const std::int64_t most = std::max({sizes.space[3], q.size() / q.shape()[3],
                                      k.shape()[0] * k.shape()[1], sizes.space[0] * q.shape()[1]});
  return gpu.fuses_products() && itemsize(q.dtype()) == 2 && sizes.widest <= max_head_size &&
         most < 1 << 28 && scores <= 0x1p62 &&
         std::ranges::all_of(std::array{rules.mask, rules.score, rules.weight}, fits_kernel);
}

NodePtr item_counter(bool is_needed) {
  const NodePtr zero = constant(std::int64_t{0}, int32);
  return is_needed ? make_node(kind::Map{Op::copy}, int32, {}, {zero}) : zero;
}

}  // namespace warpfuse
