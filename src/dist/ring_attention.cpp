// Keys and values go round the ring. While they travel, each rank attends to those that it holds,
// and merges the result by its log-sum-exp. Going back, their gradients travel with them.
#include <fmt/ranges.h>

#include <cmath>

#include "dist/history.hpp"
#include "gradient/attention.hpp"
#include "gradient/attention_definition.hpp"
#include "gradient/custom.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"
#include "warpfuse/dist.hpp"
#include "warpfuse/random.hpp"

namespace warpfuse::dist {
namespace {

/// Where the tokens of each rank lie in the whole sequence.
class Placing {
 public:
  Placing(std::string_view operation, std::int64_t length, int ranks, std::string_view layout)
      : ranks_(ranks),
        runs_(layout == "zigzag" && ranks > 1 ? 2 : 1),
        run_(length / (ranks * runs_)) {
    if (layout != "zigzag" && layout != "contiguous") {
      fail("{}: the layout '{}' is neither zigzag nor contiguous", operation, layout);
    }
    if (length < 0 || length % (ranks * runs_) != 0) {
      fail("{}: {} tokens cannot be cut into the {} equal runs of the {} layout", operation, length,
           ranks * runs_, layout);
    }
  }

  /// In arithmetic that attention can bound over a tile, so that it skips the empty ones.
  Expr position(const Expr& token, int rank) const {
    const std::int64_t gap = (runs_ - 1) * 2 * (ranks_ - 1 - rank) * run_;
    const Expr in_first_run = token + rank * run_;
    return gap == 0 ? in_first_run
                    : in_first_run + minimum(maximum(token - (run_ - 1), 0), 1) * gap;
  }

 private:
  int ranks_, runs_;
  std::int64_t run_;
};

/// The options for this rank's queries and the keys of `source`. `space` is of the whole.
AttentionOptions between(const AttentionOptions& whole, const Shape& space, const Group& group,
                         int source, std::string_view layout) {
  const Placing queries("ring_attention", space[2], group.size(), layout);
  const Placing keys("ring_attention", space[3], group.size(), layout);
  const auto global = [=, rank = group.rank()](const Expr& i, const Expr& j) {
    return std::pair(queries.position(i, rank), keys.position(j, source));
  };
  Mask mask;
  if (const auto* array = std::get_if<Expr>(&whole.mask)) {
    require_broadcast("ring_attention", array->shape(), space);
    mask = [all = broadcast_to(*array, space)](Expr b, Expr h, Expr i, Expr j) {
      return element_of(all, {b, h, i, j});
    };
  } else if (const auto* function = std::get_if<Mask>(&whole.mask)) {
    mask = *function;
  }
  AttentionOptions options = whole;
  if (mask) {
    options.mask = Mask([=](Expr b, Expr h, Expr i, Expr j) {
      const auto [query, key] = global(i, j);
      return mask(b, h, query, key);
    });
  }
  if (whole.score) {
    options.score = [=, score = whole.score](Expr s, Expr b, Expr h, Expr i, Expr j) {
      const auto [query, key] = global(i, j);
      return score(s, b, h, query, key);
    };
  }
  // Each pair of ranks drops weights of its own.
  if (whole.seed)
    options.seed =
        (converted(*whole.seed, int64) * group.size() + group.rank()) * group.size() + source;
  return options;
}

AttentionResults merged(const AttentionResults& a, const AttentionResults& b, double scale) {
  SoftmaxStatistics both{maximum(a.statistics.peak, b.statistics.peak), 0};
  const Expr log_total =
      logaddexp(both.log_share(a.statistics, scale), both.log_share(b.statistics, scale));
  both.log_total = where(log_total == -INFINITY, 0, log_total);
  const auto share = [&](const AttentionResults& part) {
    return widened(part.values) * expand_dims(exp(both.log_share(part.statistics, scale)), -1);
  };
  return {share(a) + share(b), both};
}

/// `parts` are the forward pass's Attention nodes. Given the statistics and the values of the
/// whole, each one's gradient is its share of the whole's. The gradients of q, k and v are followed
/// by those of the floats that each part's rules capture.
Exprs ring_gradients(const Nodes& parts, const Exprs& kept, const Exprs& cotangents,
                     const Group& group) {
  const Exprs whole(kept.begin() + 3, kept.end());  // the values and the statistics, after q, k, v
  Exprs totals, of_captured;
  for (Exprs held{kept[1], kept[2]}; const NodePtr& part : parts) {
    Nodes operands = part->operands;
    std::vector<bool> wanted;
    wanted.reserve(operands.size());
    for (const NodePtr& operand : operands) wanted.push_back(is_float(operand->dtype));
    for (const int i : {1, 2}) {
      operands[i] = held[i - 1].node();
      if (part != parts.back()) held[i - 1] = shift(held[i - 1], group);
      if (!totals.empty()) totals[i] = shift(totals[i], group);
    }
    const Expr attended(make_node(part->kind, part->dtype, part->shape, operands));
    Exprs flows;
    for (const Gradient& flow :
         attention_gradients(attended.node(), {{0, cotangents[0]}, {1, cotangents[1]}}, wanted)) {
      if (flow) flows.push_back(*flow);
    }
    flows = with_known_results(flows, attended, whole);
    of_captured.insert(of_captured.end(), flows.begin() + 3, flows.end());
    totals.resize(3, 0);
    for (int i = 0; i < 3; ++i) {
      totals[i] =
          materialized(part == parts.front() ? widened(flows[i]) : totals[i] + widened(flows[i]));
    }
  }
  for (const int i : {1, 2})
    totals[i] = shift(converted(totals[i], cotangent_type(kept[i].dtype())), group);
  totals.insert(totals.end(), of_captured.begin(), of_captured.end());
  return totals;
}

}  // namespace

Expr positions(std::int64_t length, const Group& group, std::string_view layout) {
  const Placing placing("positions", length, group.size(), layout);
  return placing.position(arange(length / group.size()), group.rank());
}

Expr shard(const Expr& x, const Group& group, int axis, std::string_view layout) {
  axis = checked_axis("shard", axis, x.ndim());
  return take(x, positions(x.shape()[axis], group, layout), axis);
}

Attended ring_attention_with_lse(const Expr& q, const Expr& k, const Expr& v, const Group& group,
                                 const AttentionOptions& options, std::string_view layout) {
  if (q.ndim() != 4 || k.ndim() != 4) {
    fail("ring_attention: q {} and k {} must be [batch, heads, tokens, size]", q.shape(),
         k.shape());
  }
  const int ranks = group.size();
  const Shape space{q.shape()[0], q.shape()[1], q.shape()[2] * ranks, k.shape()[2] * ranks};
  note_call(group.ranks(), fmt::format("ring_attention of {}, {}", space, layout));
  if (ranks == 1 || element_count(space) == 0) {
    between(options, space, group, 0, layout);  // for its checks
    return attention_with_lse(q, k, v, ranks == 1 ? options : AttentionOptions());
  }
  AttentionOptions seeded = options;
  if (options.dropout && known_double(*options.dropout) != 0 && !options.seed)
    seeded.seed = random::draw();

  Exprs arguments{variable(autocast(q)), variable(autocast(k)), variable(autocast(v))};
  Nodes parts;
  std::optional<AttentionResults> total;
  double scale = 1;
  Expr keys = arguments[1], values = arguments[2];
  for (int step = 0; step < ranks; ++step) {
    const int source = (group.rank() + ranks - step) % ranks;
    const Expr attended =
        attention(arguments[0], keys, values, between(seeded, space, group, source, layout));
    parts.push_back(attended.node());
    scale = parts.back()->as<kind::Attention>()->rules->scale;
    const AttentionResults part{attended,
                                SoftmaxStatistics::unstacked(stacked_statistics(parts.back()))};
    for (const NodePtr& captured : std::span(parts.back()->operands).subspan(3)) {
      if (is_float(captured->dtype)) arguments.emplace_back(captured);
    }
    total = total ? merged(*total, part, scale) : part;
    if (step + 1 < ranks) {
      keys = shift(keys, group);
      values = shift(values, group);
      if (step > 0) total->values = materialized(total->values);
    }
    total->statistics = SoftmaxStatistics::unstacked(materialized(total->statistics.stacked()));
  }

  const Exprs results{converted(total->values, arguments[0].dtype()), total->statistics.lse(scale)};
  const Exprs found = with_rule(
      {results,
       {arguments[0], arguments[1], arguments[2], results[0], total->statistics.stacked()}},
      arguments, [&](const Exprs& kept, const Exprs& cotangents) {
        return ring_gradients(parts, kept, cotangents, group);
      });
  return {found[0], found[1]};
}

}  // namespace warpfuse::dist
