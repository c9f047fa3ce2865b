#include "gradient/attention_definition.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "gradient/attention.hpp"
#include "gradient/custom.hpp"
#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/products.hpp"
#include "math/promotion.hpp"
#include "math/rules.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// A chunk holds about this many scores, or keys' elements, unless that makes too many chunks.
constexpr std::int64_t chunk_elements = 1 << 25;

/// Some queries, [batch, heads, queries, size], with all the keys and values that they might see.
struct QueryChunk {
  Expr q, k, v;
  RuleArguments at;
  Expr present = true;  // the keys that exist
  std::optional<Expr> value_scale = std::nullopt;
};

/// A hidden score's cotangent is zero, but its slope may be infinite or NaN. With a `where` around
/// all that its arithmetic starts from, their product goes no further.
NodePtr shielded(const NodePtr& score) {
  const Expr visible(make_node(kind::Parameter{parameter::visible}, bool_, {}));
  return transform({score}, topological_order({score}), [&](const Node&, const NodePtr& node) {
    const bool is_start =
        node->is<kind::Gather>() || (node->is<kind::Parameter>() && node->size() == 1);
    return is_start && is_float(node->dtype) ? where(visible, Expr(node), 0).node() : node;
  })[0];
}

/// The float32 product of operands that are rounded to `dtype`, and so are those of its gradient.
Expr narrow_product(const Expr& a, const Expr& b, DType dtype) {
  const auto product = [=](const Expr& left, const Expr& right) {
    const auto narrow = [&](const Expr& x) { return Factor{converted(x, dtype)}; };
    return Product{{}, float32, narrow(left), narrow(right)}.result();
  };
  return with_rule({{product(a, b)}, {}}, {a, b}, [&](const Exprs&, const Exprs& g) {
    return Exprs{product(g[0], b.mT()), product(a.mT(), g[0])};
  })[0];
}

/// A chunk's scores, and what becomes of their weights.
class ChunkScores {
 public:
  ChunkScores(const AttentionRules& rules, std::span<const NodePtr> operands, QueryChunk chunk,
              DefinitionUse use)
      : rules_(rules),
        captured_(operands.subspan(rules.first_captured())),
        chunk_(std::move(chunk)),
        narrow_(use.is_plan && itemsize(operands[0]->dtype) == 2),
        dtype_(operands[0]->dtype) {
    const bool differentiable = use.differentiable;
    space_ = chunk_.q.shape();
    space_.back() = chunk_.k.shape()[2];
    visible_ = rules.mask ? chunk_.present & applied(rules.mask) : chunk_.present;
    const Expr k = differentiable ? where_seen(chunk_.k) : operand(chunk_.k);
    const Expr q = differentiable ? where_seeing(chunk_.q) : operand(chunk_.q);
    const Expr products = reshape(product(grouped(q), k.mT()), space_);
    chunk_.at[parameter::score] = products.node();
    chunk_.at[parameter::visible] = broadcast(visible_.node(), space_);
    const Expr changed =
        !rules.score ? products : applied(differentiable ? shielded(rules.score) : rules.score);
    scores_ = broadcast_to(where(visible_, changed, rules.normalizes() ? -INFINITY : 0), space_);
  }

  /// Not yet multiplied by the rules' scale.
  const Expr& scores() const { return scores_; }

  /// Small weights would lose their digits in float16, so there the division comes last.
  Expr mixed(const Expr& terms, const Expr& total) const {
    return narrow_ ? mixed(terms) / total : mixed(terms / total);
  }

  Expr mixed(const Expr& weights) const {
    const Expr kept = rules_.weight ? weights * factors() : weights;
    const Expr sums = reshape(product(grouped(kept), where_seen(chunk_.v)),
                              {space_[0], space_[1], space_[2], -1});
    return chunk_.value_scale ? sums * *chunk_.value_scale : sums;
  }

 private:
  Expr applied(const NodePtr& rule) const { return apply_rule(rule, chunk_.at, captured_); }

  Expr operand(const Expr& x) const { return narrow_ ? x : widened(x); }
  Expr product(const Expr& a, const Expr& b) const {
    return narrow_ ? narrow_product(a, b, dtype_) : matmul(a, b);
  }

  Expr factors() const {
    if (!rules_.seed) return applied(rules_.weight);
    const Expr key(chunk_.at[parameter::key]);
    const auto spread = [&](const Expr& x) { return broadcast(x.node(), space_); };
    const Expr word(make_node(
        kind::Map{Op::dropout_bits}, int64, space_,
        {spread(applied(rules_.seed)), spread(applied(rules_.stream)), spread(key >> 1)}));
    const Expr drawn = word >> (key & 1) * 16 & 0xffff;
    return where(drawn >= applied(rules_.threshold), applied(rules_.weight), 0);
  }

  /// The query heads of one key head are more rows of one product.
  Expr grouped(const Expr& x) const {
    return reshape(x, {space_[0], chunk_.k.shape()[1], -1, x.shape().back()});
  }

  /// A weight of zero would not stop a NaN in a key or value that no query sees.
  Expr where_seen(const Expr& x) const {
    if (known_double(visible_) == 1) return operand(x);
    const Expr seen = broadcast_to(visible_.ndim() == 0 ? visible_ : any(visible_, 2, true),
                                   {space_[0], space_[1], 1, space_[3]});
    return where(any(grouped(seen), 2, true).mT(), operand(x), 0);
  }

  /// Nor one in a query that sees no key.
  Expr where_seeing(const Expr& x) const {
    if (known_double(visible_) == 1) return operand(x);
    return where(visible_.ndim() == 0 ? visible_ : any(visible_, 3, true), operand(x), 0);
  }

  const AttentionRules& rules_;
  std::span<const NodePtr> captured_;
  QueryChunk chunk_;
  bool narrow_;  // the products' operands
  DType dtype_;
  Shape space_;
  Expr visible_ = true;
  Expr scores_ = 0;
};

AttentionResults attend(const ChunkScores& chunk, const AttentionRules& rules, DType dtype) {
  if (!rules.normalizes()) {
    const Expr nothing = zeros_like(chunk.scores()(ellipsis, 0));
    return {converted(chunk.mixed(chunk.scores()), dtype), {nothing, nothing}};
  }
  const SoftmaxStatistics top{stop_gradient(max(chunk.scores(), -1, true)), 0};
  const Expr terms = exp(top.gap(chunk.scores(), rules.scale));
  const Expr total = where(top.blind(), 1, sum(terms, -1, true));
  const Expr values = where(top.blind(), blind_result(rules), chunk.mixed(terms, total));
  return {converted(values, dtype), {squeeze(top.peak, -1), squeeze(log(total), -1)}};
}

std::int64_t dense_step(const Node& node) {
  const Shape& q = node.operands[0]->shape;
  return std::max<std::int64_t>({chunk_elements / (q[0] * q[1] * node.operands[1]->shape[2]), 128,
                                 ceil_div(q[2], max_chunks)});
}

std::int64_t paged_step(const Node& node) {
  const Shape& keys = node.operands[1]->shape;
  const std::int64_t per_token = node.operands[3]->shape[1] * keys[1] * keys[2] * keys[3];
  return std::max(chunk_elements / per_token, ceil_div(node.shape[0], max_chunks));
}

QueryChunk dense_chunk(const Node& node, std::int64_t first, std::int64_t count) {
  const Shape& keys = node.operands[1]->shape;
  return {
      Expr(slice(node.operands[0], 2, first, count)),
      Expr(node.operands[1]),
      Expr(node.operands[2]),
      {nullptr, coordinates(0, keys[0]).node(), coordinates(1, node.operands[0]->shape[1]).node(),
       (coordinates(2, count) + first).node(), coordinates(3, keys[2]).node()}};
}

/// Each token is a batch entry with one query, and with a copy of its sequence's keys.
QueryChunk paged_chunk(const Node& node, std::int64_t first, std::int64_t count) {
  const Expr table(node.operands[3]), lengths(node.operands[4]), ends(node.operands[5]);
  const std::int64_t slots = node.operands[1]->shape[1];
  const Expr token = coordinates(0, count) + first;
  const Expr after = sum(ends <= token, -1, true);
  const Expr b = minimum(after, table.shape()[0] - 1);
  const Expr i = lengths[b] - (ends[b] - token);
  const Expr j = coordinates(3, table.shape()[1] * slots);
  const Expr present = (j < lengths[b]) & (after == b) & (i >= 0);
  const Expr last = maximum(lengths[b], 1) - 1;  // rules never meet a position past the end

  const Expr listed = where(present, table(b, floor_divide(j, slots)), 0);
  const std::int64_t page_count = node.operands[1]->shape[0];
  // A bad page stays out of range, so that its keys and values are NaN.
  const Expr is_valid = checked_below(page_count, listed, OutOfRange::page) == listed;
  const Expr page = reshape(where(is_valid, listed, page_count), {count, -1});
  const auto gathered = [&](const NodePtr& pages) {
    return permute_dims(Expr(pages)(page, reshape(j % slots, {1, -1})), {0, 2, 1, 3});
  };
  const Expr h = coordinates(1, node.shape[1]);
  return {expand_dims(Expr(slice(node.operands[0], 0, first, count)), 2),
          gathered(node.operands[1]),
          gathered(node.operands[2]),
          {nullptr, b.node(), h.node(), clip(i, 0, last).node(), minimum(j, last).node()},
          present,
          scale_of_head(Expr(node.operands[value_scale_operand]), h, node.shape[1])};
}

AttentionResults attention_by_definition(const Node& node, DefinitionUse use) {
  const AttentionRules& rules = *node.as<kind::Attention>()->rules;
  const int axis = rules.paged ? 0 : 2;
  const std::int64_t queries = node.shape[axis];
  const std::int64_t step = rules.paged ? paged_step(node) : dense_step(node);
  std::vector<Expr> values, peaks, log_totals;
  for (std::int64_t first = 0; first < queries; first += step) {
    const auto chunk =
        (rules.paged ? paged_chunk : dense_chunk)(node, first, std::min(step, queries - first));
    const AttentionResults part = attend({rules, node.operands, chunk, use}, rules, node.dtype);
    values.push_back(part.values);
    peaks.push_back(part.statistics.peak);
    log_totals.push_back(part.statistics.log_total);
  }
  const Shape rows(node.shape.begin(), node.shape.end() - 1);
  return {reshape(concat(values, axis), node.shape),
          {reshape(concat(peaks, axis), rows), reshape(concat(log_totals, axis), rows)}};
}

}  // namespace

Expr scale_of_head(const Expr& scale, const Expr& h, std::int64_t heads) {
  if (scale.ndim() == 0) return scale;
  return scale.at(floor_divide(h, heads / scale.size())).get(IndexMode::clip);
}

std::vector<Gradient> attention_gradient_by_definition(const Node& node,
                                                       const std::vector<bool>& wanted,
                                                       DefinitionUse use) {
  use.differentiable = true;
  const AttentionGradientParts parts(node);
  const std::int64_t queries = parts.d_out.shape()[2];
  const std::int64_t step = dense_step(node);
  const auto in_turn = [&](const Expr& x) { return queries > step ? materialized(x) : x; };
  // Wide, so that the chunks' shares are summed unrounded.
  Exprs variables;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const Expr input(parts.inputs[i]);
    variables.push_back(variable(wanted[i] ? widened(input) : input));
  }
  Nodes operands;
  for (const Expr& x : variables)
    operands.push_back(converted(x, parts.inputs[operands.size()]->dtype).node());

  std::vector<Gradient> totals(wanted.size());
  Exprs dq;
  for (std::int64_t first = 0; first < queries; first += step) {
    const std::int64_t count = std::min(step, queries - first);
    const auto rows = [&](const Expr& x) { return Expr(slice(x.node(), 2, first, count)); };
    // A copy of its own also keeps these scores from being merged with the forward pass's.
    QueryChunk chunk = dense_chunk(node, first, count);
    chunk.q = variables[0] = variable(widened(in_turn(chunk.q)));
    chunk.k = variables[1];
    chunk.v = variables[2];
    const ChunkScores scores(parts.rules, operands, chunk, use);
    const SoftmaxStatistics softmax{expand_dims(rows(parts.statistics.peak), -1),
                                    expand_dims(rows(parts.statistics.log_total), -1)};
    const Expr exponent = softmax.log_weight(scores.scores(), parts.rules.scale);
    // No weight passes 1, even if a kernel made the forward pass's scores, with other roundings.
    const Expr weights = parts.rules.normalizes()
                             ? exp(exponent - stop_gradient(maximum(exponent, 0)))
                             : scores.scores();
    const std::vector<Gradient> shares =
        gradients({scores.mixed(weights), sum(weights, -1)},
                  {where(softmax.blind(), 0, rows(parts.d_out)), -rows(parts.delta)}, variables);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (!wanted[i]) continue;
      const Expr share = shares[i].value_or(zeros_like(variables[i]));
      if (i == 0) dq.push_back(in_turn(share));
      if (i > 0) totals[i] = in_turn(totals[i] ? *totals[i] + share : share);
    }
  }
  if (wanted[0]) totals[0] = concat(dq, 2);
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i]) totals[i] = converted(*totals[i], cotangent_type(parts.inputs[i]->dtype));
  }
  return totals;
}

std::vector<Gradient> results_by_definition(const Node& node, DefinitionUse use) {
  if (const auto* gradient = node.as<kind::AttentionGradient>()) {
    return attention_gradient_by_definition(node, gradient->wanted, use);
  }
  const auto [values, statistics] = attention_by_definition(node, use);
  return {values, statistics.lse(node.as<kind::Attention>()->rules->scale), statistics.stacked()};
}

Nodes expand_attention(const Nodes& outputs, const Expansion& expansion) {
  const Nodes order = topological_order(outputs);
  if (std::ranges::any_of(order, &Node::is<kind::Parameter>)) {
    fail("attention: an argument of a mask or score is used outside that function");
  }
  if (std::ranges::none_of(order, &Node::is<kind::Attention, kind::AttentionGradient>))
    return outputs;
  std::unordered_map<const Node*, std::vector<Gradient>> results;
  return without_marks(transform(outputs, order, [&](const Node& old, const NodePtr& node) {
    if (const auto* result = old.as<kind::Result>();
        result != nullptr && results.contains(old.operands[0].get())) {
      return variable(*results.at(old.operands[0].get())[result->index]).node();
    }
    if (!old.is<kind::Attention, kind::AttentionGradient>()) return node;
    const std::vector<Gradient>& expanded = results[&old] = expansion(*node);
    return old.is<kind::Attention>() ? expanded[0]->node() : node;
  }));
}

}  // namespace warpfuse
