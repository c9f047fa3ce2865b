#include "nn/linear_loops.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "gradient/chain_axes.hpp"
#include "gradient/reverse.hpp"
#include "graph/views.hpp"
#include "math/batching.hpp"
#include "math/promotion.hpp"
#include "math/ranges.hpp"
#include "nn/linear_step.hpp"
#include "support.hpp"
#include "warpfuse/linear_attention.hpp"

namespace warpfuse::nn {
namespace {

/// Fewer would not fill a chunk.
constexpr std::int64_t fewest_tokens = 16;
/// With fewer, the whole loop is one kernel with a short step, and products gain little.
constexpr std::int64_t fewest_keys = 32;

std::int64_t count_of(const Digits& digits) { return shape_of({digits})[0]; }

/// Whether the gradient still comes out right through the logarithm, which divides by the value:
/// where that vanishes, so must its own slope.
bool is_flat_at_zero(const NodePtr& decay) {
  const auto is_end = [](const Node& node) {
    return !is_float(node.dtype) || is_map(node, Op::exp) || is_map(node, Op::logistic);
  };
  const Nodes order = topological_order({decay}, is_end);
  const auto is_fixed = [](const NodePtr& node) {
    return !is_float(node->dtype) || node->is<kind::Constant>();
  };
  const auto keeps_ratio = [&](const NodePtr& node) {
    if (is_map(*node, Op::logistic)) return node->operands[0]->is<kind::Constant>();
    return is_fixed(node) || is_map(*node, Op::exp) || is_conversion(*node) || is_mark(*node) ||
           is_map(*node, Op::multiply) || is_map(*node, Op::where) ||
           node->is<kind::View, kind::Reshape, kind::Concat>();
  };
  const auto has_no_slope = [&](const NodePtr& node) {
    return is_fixed(node) || (!is_end(*node) && !is_mark(*node) &&
                              node->is<kind::Map, kind::View, kind::Reshape, kind::Concat>());
  };
  return std::ranges::all_of(order, keeps_ratio) || std::ranges::all_of(order, has_no_slope);
}

/// Of an exponential, or of a factor that is known to lie between 0 and 1.
Expr log_of_decay(const NodePtr& decay, DType wide) {
  const Node* source = decay.get();
  while (is_conversion(*source) && source->dtype == wide) source = source->operands[0].get();
  if (is_map(*source, Op::exp)) return converted(Expr(source->operands[0]), wide);
  const ValueRange range = value_range(*decay);
  need(range.low >= 0 && range.high <= 1);
  const Expr factor = converted(Expr(decay), wide);
  constexpr double safely_positive = 0x1p-10;
  if (range.low >= safely_positive) return log(factor);
  need(is_flat_at_zero(decay));
  const Expr vanishes = factor < std::pow(finfo(wide).eps, 2);
  return where(vanishes, -std::numeric_limits<double>::infinity(), log(where(vanishes, 1, factor)));
}

/// Whether all the whole arrays that it is made from are in bfloat16.
bool comes_of_bfloat16(const NodePtr& array) {
  const auto is_end = [&](const Node& node) {
    return node.dtype == bfloat16 || node.size() < array->size() ||
           !node.is<kind::Map, kind::View, kind::Reshape, kind::Concat>();
  };
  bool found = false;
  for (const NodePtr& node : topological_order({array}, is_end)) {
    if (!is_end(*node) || node->is<kind::Constant>() || !is_float(node->dtype)) continue;
    if (node->dtype != bfloat16 && node->size() >= array->size()) return false;
    found |= node->dtype == bfloat16;
  }
  return found;
}

class TokenLoop {
 public:
  TokenLoop(const Node& loop, const OpenLoop& open, LinearStep step)
      : how_(*loop.as<kind::Loop>()),
        initial_(loop.operands[0]),
        wide_(initial_->dtype),
        step_(std::move(step)),
        records_(open.step.outputs.begin() + how_.states, open.step.outputs.end()),
        time_{{time_axis, 1, how_.count}} {
    for (const NodePtr& state : open.step.states) stacks_[state.get()] = nullptr;
    for (std::size_t i = 0; i < open.streams.size(); ++i)
      stacks_[open.step.rows[i].get()] = open.streams[i];
    for (const NodePtr& operand : loop.operands) outside_.insert(operand.get());
    // The first of several axes is the batch.
    Digits& heads = step_.heads;
    if (heads.size() > 1) batch_ = {heads[0]};
    heads.erase(heads.begin(), heads.begin() + std::ssize(batch_));
  }

  Nodes results() {
    const bool by_channel = step_.decay.spans(step_.keys);
    need(count_of(step_.keys) >= fewest_keys);
    const Digits& heads = step_.heads;
    Digits key_heads = heads, query_heads = heads;
    while (!key_heads.empty() && !step_.k.spans({key_heads.back()}) &&
           !step_.q.spans({key_heads.back()})) {
      key_heads.pop_back();
    }
    query_heads.insert(query_heads.end(), step_.queries.begin(), step_.queries.end());
    const Frame gates{batch_, heads, time_}, states{batch_, heads, step_.keys, step_.values};
    const Frame own = own_frame(initial_->shape);

    LinearAttentionOptions options;
    options.log_decay = log_decay(by_channel ? Frame{batch_, heads, time_, step_.keys} : gates);
    if (step_.beta) options.beta = product(*step_.beta, gates, wide_);
    options.state = in_frame({initial_, own}, states);
    options.scale = product(step_.scale, {}, wide_);
    const DType dtype = token_type();
    const auto [values, last] = linear_attention_with_state(
        product(step_.q,
                {batch_, step_.queries.empty() ? key_heads : query_heads, time_, step_.keys},
                dtype),
        product(step_.k, {batch_, key_heads, time_, step_.keys}, dtype),
        product(step_.v, {batch_, heads, time_, step_.values}, dtype), options);

    Frame rows = step_.result.frame;
    rows.insert(rows.begin(), time_);
    const Expr read =
        in_frame({in_turn(values).node(), {batch_, query_heads, time_, step_.values}}, rows);
    Nodes found = records_from(converted(read, step_.result.node->dtype).node());
    found.insert(found.begin(), in_frame({last.node(), states}, own).node());
    return found;
  }

 private:
  static Expr in_frame(const Framed& array, const Frame& frame) {
    const NodePtr found = arranged(array, frame);
    need(found != nullptr);
    return Expr(found);
  }
  /// The tokens in the order in which the loop takes them, and back.
  Expr in_turn(const Expr& x) const { return how_.reverse && x.ndim() > 2 ? flip(x, 2) : x; }

  /// Its values in all steps.
  Framed whole(Framed array) {
    const auto is_known = [&](const Node& node) {
      return stacks_.contains(&node) || outside_.contains(&node);
    };
    add_stacks(topological_order({array.node}, is_known), how_.count, stacks_);
    const auto stack = stacks_.find(array.node.get());
    if (stack == stacks_.end()) return array;
    need(stack->second != nullptr);
    array.frame.insert(array.frame.begin(), time_);
    return {stack->second, array.frame};
  }

  Expr product(const Monomial& monomial, const Frame& frame, DType dtype) {
    std::optional<Expr> total;
    for (const auto& [array, divides] : monomial.factors) {
      Framed all = whole(array);
      if (is_conversion(*all.node) && all.node->dtype == wide_ && dtype != wide_ &&
          all.node->operands[0]->dtype == dtype) {
        all.node = all.node->operands[0];
      }
      const Expr factor = in_turn(in_frame(all, frame));
      if (monomial.factors.size() == 1 && monomial.coefficient == 1 && !divides)
        return converted(factor, dtype);
      const Expr wide = converted(factor, wide_);
      total = divides ? total.value_or(1) / wide : total ? *total * wide : wide;
    }
    if (!total) return full(shape_of(frame), monomial.coefficient, dtype);
    return converted(monomial.coefficient == 1 ? *total : *total * monomial.coefficient, dtype);
  }

  std::optional<Expr> log_decay(const Frame& frame) {
    const double rate = step_.decay.coefficient;
    need(rate > 0 && rate <= 1);
    std::optional<Expr> total;
    if (rate < 1) total = full(shape_of(frame), std::log(rate), wide_);
    for (const auto& [array, divides] : step_.decay.factors) {
      need(!divides);
      const Framed all = whole(array);
      const Expr term = in_turn(in_frame({log_of_decay(all.node, wide_).node(), all.frame}, frame));
      total = total ? *total + term : term;
    }
    return total;
  }

  /// Products round their operands only where the tokens and the records have no more digits.
  /// float16 lacks the state's range.
  DType token_type() {
    const auto is_narrow = [&](const Monomial& vector, const Digits& along) {
      return std::ranges::any_of(vector.factors, [&](const StepFactor& factor) {
        return Monomial{1, {factor}}.spans(along) && comes_of_bfloat16(whole(factor.array).node);
      });
    };
    const auto is_rounded = [&](const NodePtr& record) {
      return record->dtype == bfloat16 ||
             std::ranges::count(topological_order({record}), step_.result.node) == 0;
    };
    const bool rounds = wide_ == float32 && is_narrow(step_.q, step_.keys) &&
                        is_narrow(step_.k, step_.keys) && is_narrow(step_.v, step_.values) &&
                        std::ranges::all_of(records_, is_rounded);
    return rounds ? bfloat16 : wide_;
  }

  Nodes records_from(const NodePtr& read) {
    stacks_[step_.result.node.get()] = read;
    Nodes found;
    for (const NodePtr& record : records_)
      found.push_back(broadcast(whole({record}).node, stacked(record->shape, how_.count)));
    return found;
  }

  const kind::Loop& how_;
  NodePtr initial_;
  DType wide_;
  LinearStep step_;
  Nodes records_;
  Digits time_, batch_;
  NodeSet outside_;
  Replacements stacks_;
};

}  // namespace

std::optional<Nodes> as_linear_attention(const Nodes& results) {
  if (results.size() < 2 || !std::ranges::all_of(results, &Node::is<kind::Result>)) return {};
  const NodePtr& loop = results[0]->operands[0];
  const auto* how = loop->as<kind::Loop>();
  // The second state is the loop's own counter, which is not among the results.
  const bool has_form = how != nullptr && !how->stops && how->count >= fewest_tokens &&
                        how->states == 2 && results[1]->as<kind::Result>()->index == 2;
  if (!has_form || !is_among(results[0]->dtype, {float32, float64}) ||
      results[0]->shape.size() < 2 || communicates(loop)) {
    return {};
  }
  const ScopedValue types_are_settled(autocast_type(), {});
  const OpenLoop open = opened(*loop, loop->operands, {});
  const std::optional<LinearStep> step = linear_step(open.step);
  try {
    return step ? std::optional(TokenLoop(*loop, open, *step).results()) : std::nullopt;
  } catch (const NoChain&) {
    return std::nullopt;
  }
}

}  // namespace warpfuse::nn
