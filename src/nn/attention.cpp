// Checks attention's arguments, and traces the user's functions.
#include "warpfuse/attention.hpp"

#include <fmt/ranges.h>

#include <cmath>

#include "gradient/attention_definition.hpp"
#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "math/rules.hpp"
#include "support.hpp"
#include "warpfuse/random.hpp"

namespace warpfuse {
namespace {

Expr scalar(int which, DType dtype = int64) {
  return Expr(make_node(kind::Parameter{which}, dtype, {}));
}

Expr checked_scalar(std::string_view what, const Expr& value) {
  if (value.size() != 1)
    fail("attention: {} must be a scalar, not of shape {}", what, value.shape());
  return value.ndim() == 0 ? value : reshape(value, {});
}

/// A hidden score may index a table out of its range, as `bias[i - j]` does outside a window.
NodePtr guard_lookups(const NodePtr& score, std::int64_t keys) {
  const Expr visible = scalar(parameter::visible, bool_);
  return transform({score}, topological_order({score}), [&](const Node&, const NodePtr& node) {
    if (!node->is<kind::Gather>()) return node;
    Nodes operands = node->operands;
    for (std::size_t axis = 0; const AxisSource& from : node->as<kind::Gather>()->axes) {
      const bool holds_keys = operands[0]->shape[axis++] >= keys;
      if (from.index < 0) continue;
      NodePtr& index = operands[from.index];
      if ((index->is<kind::Parameter>() && holds_keys) || !depends_on(index, parameter::key))
        continue;
      index = where(visible, Expr(index), 0).node();
    }
    return make_node(node->kind, node->dtype, node->shape, operands);
  })[0];
}

/// `space` is [batch, heads, queries, keys].
AttentionRules trace_rules(const AttentionOptions& options, const Shape& space, DType wide,
                           std::int64_t head_size, const std::optional<Expr>& key_scale) {
  // Both would number their Parameters alike.
  static thread_local bool tracing_rules = false;
  if (tracing_rules) fail("attention: a mask or score cannot itself call attention");
  const ScopedValue tracing(tracing_rules, true);
  const std::array at{scalar(parameter::batch), scalar(parameter::head), scalar(parameter::query),
                      scalar(parameter::key)};
  AttentionRules rules;
  std::optional<Expr> mask;
  if (const auto* function = std::get_if<Mask>(&options.mask); function != nullptr && *function) {
    mask = checked_scalar("what the mask returns", (*function)(at[0], at[1], at[2], at[3]));
  } else if (const auto* array = std::get_if<Expr>(&options.mask)) {
    require_broadcast("attention", array->shape(), space);
    if (array->size() > 0) mask = element_of(broadcast_to(*array, space), {at.begin(), at.end()});
  }
  if (mask && mask->dtype() != bool_) {
    fail("attention: the mask is {}, not bool; a bias belongs in `score`", name(mask->dtype()));
  }
  if (mask) rules.mask = mask->node();

  const Expr scale = checked_scalar(
      "the scale", options.scale.value_or(1 / std::sqrt(std::max<double>(head_size, 1))));
  const std::optional<double> known = known_double(scale);
  if (!options.score && !key_scale && known && *known > 0x1p-60 && *known < 0x1p60) {
    rules.scale = *known;
  } else {
    Expr factor = converted(scale, wide);
    if (key_scale) factor = factor * scale_of_head(*key_scale, at[1], space[1]);
    Expr score = scalar(parameter::score, wide) * factor;
    if (options.score) score = options.score(score, at[0], at[1], at[2], at[3]);
    rules.score = converted(checked_scalar("what the score returns", score), wide).node();
    if (mask) rules.score = guard_lookups(rules.score, space[3]);
  }

  const Expr p =
      checked_share("attention: dropout", checked_scalar("dropout", options.dropout.value_or(0)));
  if (known_double(p) != 0) {
    const Expr seed = options.seed ? checked_scalar("the seed", *options.seed) : random::draw();
    require_integers("attention", "the seed", seed);
    rules.seed = random::for_each_step(seed).node();
    rules.stream = ((at[0] * space[1] + at[1]) * space[2] + at[2]).node();
    // A share of NaN drops nothing, so that it shows.
    rules.threshold = astype(round(where(p > 0, converted(p, float32), 0) * 0x1p16), int32).node();
    rules.weight = converted(1.0 / (1 - p), wide).node();
  }
  return rules;
}

/// `k` and `v` have their heads on axis `heads`, and agree but for their last axis.
void check_heads(std::string_view operation, const Expr& q, int query_rank, const Expr& k,
                 const Expr& v, int heads) {
  const auto refuse = [&](std::string_view why) {
    fail("{}: q {}, k {} and v {} {}", operation, q.shape(), k.shape(), v.shape(), why);
  };
  if (q.ndim() != query_rank || k.ndim() != 4 || v.ndim() != 4) {
    refuse(fmt::format("must have {}, 4 and 4 axes", query_rank));
  }
  if (!std::equal(k.shape().begin(), k.shape().end() - 1, v.shape().begin())) {
    refuse("differ in their numbers of keys and values");
  }
  if (q.shape().back() != k.shape().back()) refuse("differ in head size");
  if (query_rank == 4 && q.shape()[0] != k.shape()[0]) refuse("differ in batch size");
  if (q.shape()[1] > 0 && (k.shape()[heads] == 0 || q.shape()[1] % k.shape()[heads] != 0)) {
    refuse("do not have a whole number of query heads for each key head");
  }
  const bool paged = query_rank == 3;
  const auto is_narrow = [](const Expr& x) {
    return is_float(x.dtype()) && itemsize(x.dtype()) == 1;
  };
  const bool agree = k.dtype() == q.dtype() && v.dtype() == q.dtype();
  if (!is_float(q.dtype()) || !(agree || (paged && is_narrow(k) && is_narrow(v)))) {
    fail("{}: q, k and v must have one float type{}, not {}, {} and {}", operation,
         paged ? ", or k and v both be FP8" : "", name(q.dtype()), name(k.dtype()),
         name(v.dtype()));
  }
}

/// A scalar or one for each key head, in the type that `q` is computed in.
Expr checked_cache_scale(std::string_view what, const Expr& scale, const Expr& q,
                         std::int64_t key_heads) {
  Expr wide = converted(scale, compute_type(q.dtype()));
  if (scale.size() == 1) return checked_scalar(what, wide);
  if (scale.shape() != Shape{key_heads}) {
    fail(
        "paged_attention: {} has shape {}; it must be a scalar, or have one element for each of {} "
        "key heads",
        what, scale.shape(), key_heads);
  }
  return wide;
}

Attended attend(Nodes operands, bool paged, const Shape& space, const AttentionOptions& options,
                const std::optional<Expr>& key_scale = std::nullopt) {
  const DType dtype = operands[0]->dtype;
  const DType wide = compute_type(dtype);
  const Shape rows(operands[0]->shape.begin(), operands[0]->shape.end() - 1);
  Shape shape = rows;
  shape.push_back(operands[2]->shape.back());
  if (element_count(space) == 0 || element_count(rows) == 0) {
    return {zeros(shape, dtype), full(rows, -INFINITY, wide)};
  }
  if (operands[1]->size() == 0 || operands[2]->size() == 0) {
    fail("attention: k {} and v {} have no elements", operands[1]->shape, operands[2]->shape);
  }
  AttentionRules rules = trace_rules(options, space, wide, operands[0]->shape.back(), key_scale);
  rules.paged = paged;
  capture(rules, operands);
  // A paged mask is never asked about a position past its sequence's end.
  if (!paged) tabulate_reductions(rules, operands, space);
  const NodePtr node = make_node(kind::Attention{std::make_shared<AttentionRules>(rules)}, dtype,
                                 shape, std::move(operands));
  return {Expr(node), Expr(result_of(node, 1, wide, rows))};
}

}  // namespace

Attended attention_with_lse(const Expr& q, const Expr& k, const Expr& v,
                            const AttentionOptions& options) {
  const std::array cast{autocast(q), autocast(k), autocast(v)};
  check_heads("attention", cast[0], 4, cast[1], cast[2], 1);
  return attend({cast[0].node(), cast[1].node(), cast[2].node()}, false,
                {q.shape()[0], q.shape()[1], q.shape()[2], k.shape()[2]}, options);
}

Attended paged_attention_with_lse(const Expr& q, const PagedCache& cache,
                                  const std::optional<Expr>& query_ends,
                                  const AttentionOptions& options) {
  constexpr std::string_view operation = "paged_attention";
  check_heads(operation, q, 3, cache.keys, cache.values, 2);
  const Shape& table = cache.page_table.shape();
  if (table.size() != 2) fail("{}: the page table has shape {}, not two axes", operation, table);
  const std::int64_t tokens = q.shape()[0];
  if (!query_ends && table[0] > 0 && tokens % table[0] != 0) {
    fail("{}: {} sequences cannot share {} tokens equally; pass their ends", operation, table[0],
         tokens);
  }
  const Expr ends = query_ends
                        ? *query_ends
                        : (arange(table[0]) + 1) * (tokens / std::max<std::int64_t>(table[0], 1));
  require_integers(operation, "the page table", cache.page_table);
  for (const auto& [what, array] : {std::pair("the lengths", cache.lengths), {"the ends", ends}}) {
    require_integers(operation, what, array);
    if (array.shape() != Shape{table[0]}) {
      fail("{}: {} have shape {}, for {} sequences", operation, what, array.shape(), table[0]);
    }
  }
  const std::int64_t capacity = table[1] * cache.keys.shape()[1];
  const Expr counts = diff(converted(ends, int64), 0, 1, 0);
  const Expr ordered = ends - counts + checked_below(tokens + 1, counts, OutOfRange::query_end);
  const auto checked = [&](std::string_view what, const Expr& scale) {
    return checked_cache_scale(what, scale, q, cache.keys.shape()[2]);
  };
  std::optional<Expr> key_scale;
  if (cache.key_scale) key_scale = checked("key_scale", *cache.key_scale);
  return attend(
      {q.node(), cache.keys.node(), cache.values.node(), converted(cache.page_table, int64).node(),
       checked_below(capacity + 1, cache.lengths, OutOfRange::cache_length).node(),
       checked_below(tokens + 1, ordered, OutOfRange::query_end).node(),
       checked("value_scale", cache.value_scale.value_or(1)).node()},
      true, {table[0], q.shape()[1], capacity, capacity}, options, key_scale);
}

}  // namespace warpfuse
