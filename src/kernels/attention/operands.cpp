#include "kernels/attention/operands.hpp"

#include <algorithm>
#include <numeric>

#include "gradient/attention_definition.hpp"
#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "kernels/tiled.hpp"
#include "math/checks.hpp"

namespace warpfuse {
namespace {

/// `product * scale + bias` as one multiply-add. The tensor cores' sum has no last bit to keep.
NodePtr with_scale_fused(const Node& /*old*/, const NodePtr& score) {
  if (!is_map(*score, Op::add) && !is_map(*score, Op::subtract)) return score;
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

bool can_write(const Node& node, const Buffer& buffer) {
  if (!buffer.layout.strides_for(node.shape) || buffer.layout.offset != 0) return false;
  if (node.shape.size() == 4) return buffer.alignment >= itemsize(node.dtype);  // one for each row
  return has_vector_rows(buffer, node.shape);
}

std::string_view name_of(Pass pass) {
  switch (pass) {
    case Pass::forward: return "attention";
    case Pass::dq: return "attention dq";
    case Pass::dk: return "attention dk";
    case Pass::dv: return "attention dv";
    case Pass::dk_dv: return "attention dk and dv";
    case Pass::all: return "attention dq, dk and dv";
    case Pass::by_key: return "attention sums by key";
    case Pass::by_query: return "attention sums by query";
    case Pass::by_distance: return "attention sums by distance";
    default: return "attention sums by score";
  }
}

}  // namespace

NodePtr attention_node(const AttentionConfig& config, DType dtype, const Shape& shape,
                       const AttentionArrays& arrays, const AttentionRules& rules,
                       std::span<const NodePtr> inputs, const TileGrid& grid,
                       const Signature& signature, const NodePtr& slope) {
  using enum Port::Use;
  Ported ports{
      {{"q", read, &tma_row_reader}, arrays.q},
      {{"k", read, &tma_row_reader}, arrays.k},
      {{"v", read, &tma_row_reader}, arrays.v},
      {{"d_out", read, &tma_row_reader}, arrays.d_out},
      {{"statistics", read}, arrays.statistics},
      {{.name = "sums", .use = updated, .result = 2}, arrays.sums},
      {{"taken", updated}, arrays.counts_items ? constant(std::int64_t{0}, int32) : nullptr}};

  // The rules are never stored. Some use a Parameter, which is the scores so far.
  Nodes captured(inputs.begin() + rules.first_captured(), inputs.end());
  if (!config.packed) align_tables(captured, grid.space, signature, ports);
  const Expr scores(make_node(kind::Parameter{}, float32, grid.space));
  RuleArguments at = every_position(grid.space);
  at[parameter::score] = scores.node();
  const auto applied = [&](const NodePtr& rule, const Expr& otherwise) {
    return rule ? apply_rule(rule, at, captured) : otherwise;
  };
  const auto splice = [&](std::string_view name, const Expr& value, bool rare = false) {
    ports.emplace_back(Port{.name = name, .use = spliced, .rare = rare},
                       broadcast(value.node(), grid.space));
  };

  at[parameter::visible] = constant(std::int64_t{1}, bool_, {1, 1, 1, 1});
  const NodePtr score =
      rules.score ? transform({rules.score}, topological_order({rules.score}), with_scale_fused)[0]
                  : nullptr;
  const Expr whole_score = applied(score, scores), whole_slope = applied(slope, 0);
  const Expr visible = applied(rules.mask, Expr(at[parameter::visible]));
  at[parameter::visible] = visible.node();
  splice("score", whole_score);
  splice("partial_score", applied(score, scores));  // which looks nothing up for a hidden score
  splice("slope", whole_slope);                     // by the product, or else by a lookup
  splice("partial_slope", applied(slope, 0));
  splice("weight", rules.weight ? scores * applied(rules.weight, 1) : scores);
  splice("visible", visible);
  if (config.drops) {
    splice("seed", applied(rules.seed, 0));
    splice("stream", applied(rules.stream, 0));
    splice("threshold", applied(rules.threshold, 0));
  }

  // The rest are the producer's. An unseen key matters where it is multiplied into a result.
  const TileGrid each_key{grid.space, grid.space[2], 1, !rules.paged, grid.lengths};
  const bool hides = rules.mask && is_among(config.pass, {Pass::forward, Pass::dq, Pass::all});
  splice("key_is_seen", hides ? tile_states(rules.mask, captured, each_key) > 0 : true, true);
  // At tiles' numbers in place of positions, as the next is at pages'.
  splice("tile_state", rules.mask ? tile_states(rules.mask, captured, grid) : 2, true);
  if (rules.paged) {
    const Expr b(at[parameter::batch]), h(at[parameter::head]);
    const Expr listed = Expr(inputs[3]).at(b, Expr(at[parameter::key])).get(IndexMode::clip);
    const Expr is_valid = checked_below(inputs[1]->shape[0], listed, OutOfRange::page) == listed;
    splice("page", where(is_valid, listed, -1), true);
    splice("length", Expr(inputs[4])[b], true);
    splice("query_end", Expr(inputs[5])[b], true);
    splice("value_scale", scale_of_head(Expr(inputs[value_scale_operand]), h, grid.space[1]), true);
  } else {
    for (const char* name : {"page", "length", "query_end"}) splice(name, 0, true);
    splice("value_scale", 1, true);
  }
  return kernel_node({.name = name_of(config.pass),
                      .noun = "attention",
                      .names_results = config.pass == Pass::forward,
                      .ends_group = "attention fuses only its mask and score",
                      .can_write = can_write,
                      .permutes_results = true},
                     config, dtype, shape, ports);
}

Sizes::Sizes(const AttentionRules& rules, std::span<const NodePtr> inputs)
    : dtype(inputs[0]->dtype) {
  const Shape &q = inputs[0]->shape, &k = inputs[1]->shape;
  const std::int64_t keys = rules.paged ? k[1] * inputs[3]->shape[1] : k[2];
  space = {inputs[rules.paged ? 3 : 0]->shape[0], q[1], rules.paged ? keys : q[2], keys};
  tokens = q[rules.paged ? 0 : 2];
  queries = rules.paged ? ceil_div(tokens, space[0]) : tokens;
  key_heads = k[rules.paged ? 2 : 1];
  head_size = k[3];
  widest = std::max(head_size, inputs[2]->shape[3]);
  most_rows = std::max({keys, inputs[0]->size() / k[3], k[0] * key_heads, space[0] * q[1]});
}

bool family_takes(const Sizes& sizes, const AttentionRules& rules) {
  const double scores =
      std::reduce(sizes.space.begin(), sizes.space.end(), 1.0, std::multiplies<double>());
  return sizes.most_rows < max_kernel_rows && scores <= 0x1p62 &&
         std::ranges::all_of(std::array{rules.mask, rules.score, rules.weight}, fits_kernel);
}

}  // namespace warpfuse
