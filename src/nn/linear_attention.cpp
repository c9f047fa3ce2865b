// Checks linear attention's arguments, and cuts the tokens into chunks.
#include "warpfuse/linear_attention.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "gradient/composite.hpp"
#include "gradient/custom.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "nn/linear_chunks.hpp"
#include "nn/linear_operands.hpp"
#include "nn/permuted_rows.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

using nn::linear_name, nn::LinearOperands;

/// Longer chunks mean fewer launches and states, but more pairs of tokens.
constexpr std::int64_t shortest_chunk = 16, longest_chunk = 128;

void check_linear_tokens(const Expr& q, const Expr& k, const Expr& v) {
  const auto refuse = [&](std::string_view why) {
    fail("{}: q {}, k {} and v {} {}", linear_name, q.shape(), k.shape(), v.shape(), why);
  };
  if (q.ndim() != 4 || k.ndim() != 4 || v.ndim() != 4) refuse("must have 4 axes each");
  for (const auto& [axis, what] : {std::pair(0, "differ in batch size"), {2, "differ in length"}}) {
    if (q.shape()[axis] != k.shape()[axis] || k.shape()[axis] != v.shape()[axis]) refuse(what);
  }
  if (q.shape()[3] != k.shape()[3]) refuse("differ in head size");
  const auto divides = [](const Expr& a, const Expr& b) {
    return a.shape()[1] > 0 && b.shape()[1] > 0 && b.shape()[1] % a.shape()[1] == 0;
  };
  if (!divides(k, v)) refuse("do not have a whole number of value heads for each key head");
  for (const Expr& other : {k, v}) {
    if (divides(q, other) || divides(other, q)) continue;
    refuse("have a number of query heads that neither divides the others' nor is a multiple");
  }
  if (!is_float(q.dtype()) || itemsize(q.dtype()) == 1 || k.dtype() != q.dtype() ||
      v.dtype() != q.dtype()) {
    fail("{}: q, k and v must have one float type of 16 bits or more, not {}, {} and {}",
         linear_name, name(q.dtype()), name(k.dtype()), name(v.dtype()));
  }
}

/// `x` with all of `shape`, of whose axes it has each, if only with length 1.
Expr checked_operand(std::string_view what, const Expr& x, const Shape& shape,
                     std::string_view axes) {
  if (!is_float(x.dtype())) fail("{}: {} is {}, not a float", linear_name, what, name(x.dtype()));
  const auto stretches = [](std::int64_t own, std::int64_t due) { return own == due || own == 1; };
  if (!std::ranges::equal(x.shape(), shape, stretches)) {
    fail("{}: {} has shape {}, not {}, which is [{}]", linear_name, what, x.shape(), shape, axes);
  }
  return broadcast_to(x, shape);
}

/// Heads as three axes, along which the arrays with fewer heads broadcast.
class HeadAxes {
 public:
  explicit HeadAxes(std::array<std::int64_t, 3> counts) : counts_(counts) {
    std::ranges::sort(counts_);
  }

  std::int64_t most() const { return counts_[2]; }

  /// Of [batch, heads, rows, columns].
  Expr split(const Expr& x) const {
    Shape batch{x.shape()[0]};
    for (std::int64_t before = 1; const std::int64_t count : counts_) {
      batch.push_back(count <= x.shape()[1] ? count / before : 1);
      before = count;
    }
    return reshape(x, with_matrix(batch, x.shape()[2], x.shape()[3]));
  }

 private:
  std::array<std::int64_t, 3> counts_;
};

/// Where the tokens lie in the chunks. Zeros fill the rest, and change no state.
class TokenChunks {
 public:
  TokenChunks(std::int64_t tokens, const std::optional<Expr>& ends, bool mixes) : tokens_(tokens) {
    const std::int64_t sequences = ends ? ends->size() : 1;
    // Each packed sequence may waste a chunk, so those are no longer than the mean one.
    const std::int64_t fitting = power_of_two_within(ends ? tokens / sequences : 2 * tokens - 1);
    length_ = std::clamp(fitting, shortest_chunk, longest_chunk);
    count_ = ceil_div(tokens, length_) + sequences - 1;
    if (mixes) count_ = nn::in_whole_steps(count_);
    if (ends) pack(converted(*ends, int64));
  }

  std::optional<nn::ChunkOwners> owners;

  /// [batch, heads, tokens, columns], with a row for each slot of the chunks.
  Expr spread(const Expr& x) const {
    if (owners) return moved(x, token_of_slot_, slot_of_token_);
    return slots() == tokens_ ? x : pad(x, {{0, 0}, {0, 0}, {0, slots() - tokens_}, {0, 0}});
  }
  Expr cut(const Expr& x) const {
    Shape batch = batch_of(x);
    batch.push_back(count_);
    return reshape(x, with_matrix(batch, length_, x.shape().back()));
  }
  /// The inverse of both.
  Expr gathered(const Expr& chunks, std::int64_t heads) const {
    const Expr x = reshape(chunks, {chunks.shape()[0], heads, slots(), chunks.shape().back()});
    return owners ? moved(x, slot_of_token_, token_of_slot_)
                  : x(ellipsis, Slice{0, tokens_}, Slice{});
  }

 private:
  std::int64_t slots() const { return count_ * length_; }

  /// An index of -1 stands for no partner.
  static Expr moved(const Expr& x, const Expr& order, const Expr& inverse) {
    const auto paired = [](const Expr& rows, const Expr& partners) {
      return where(expand_dims(partners >= 0, 1), rows, 0);
    };
    return paired(permuted_rows(paired(x, inverse), order, inverse, 2), order);
  }

  /// Every sequence starts a chunk, so a state changes hands only between chunks. Sequence s starts
  /// s chunks later than the one that holds its first token would, which leaves room for all.
  void pack(const Expr& ends) {
    const std::int64_t sequences = ends.size();
    const auto at = [](const Expr& x, const Expr& i) { return take(x, i, 0, IndexMode::clip); };
    const Expr starts = concat({zeros({1}, int64), ends[Slice{0, -1}]});
    const Expr first = floor_divide(minimum(starts, tokens_ - 1), length_) + arange(sequences);
    const Expr last = concat({first[Slice{1}], full({1}, count_, int64)}) - 1;
    const Expr owner = searchsorted(first, arange(count_), "right") - 1;
    owners = {owner, first, last};

    const Expr shifts = first * length_ - starts;
    const Expr tokens = arange(tokens_), sequence = searchsorted(ends, tokens, "right");
    slot_of_token_ = where(sequence < sequences, tokens + at(shifts, sequence), -1);
    const Expr own = expand_dims(owner, 1);
    const Expr held = reshape(arange(slots()), {count_, length_}) - at(shifts, own);
    token_of_slot_ = reshape(where(held < at(ends, own), held, -1), {slots()});
  }

  std::int64_t tokens_, length_, count_;
  Expr token_of_slot_ = 0, slot_of_token_ = 0;
};

/// The recurrence as it is defined. Products would only round the state, and add launches.
LinearAttended attend_to_one_token(const nn::LinearTokens& token, Expr state, const Expr& scale) {
  const auto recalled = [&](const Expr& key) { return sum(state * widened(key).mT(), -2, true); };
  if (token.log_decay) state *= exp(token.log_decay->mT());
  const Expr v = widened(token.v);
  state += widened(token.k).mT() * (token.beta ? *token.beta * (v - recalled(token.k)) : v);
  return {converted(scale * recalled(token.q), token.v.dtype()), state};
}

LinearAttended in_array_math(const LinearOperands& x) {
  const ScopedValue cast(autocast_type(), {});
  nn::LinearTokens tokens{x.q, x.k, x.v};
  if (x.log_decay) tokens.log_decay = converted(*x.log_decay, x.state.dtype());
  if (x.beta) tokens.beta = converted(*x.beta, x.state.dtype());
  const auto each = [&](const auto& change) {
    for (Expr* array : {&tokens.q, &tokens.k, &tokens.v}) *array = change(*array);
    for (std::optional<Expr>* gate : {&tokens.log_decay, &tokens.beta}) {
      if (*gate) *gate = change(**gate);
    }
  };
  const HeadAxes axes({x.q.shape()[1], x.k.shape()[1], x.v.shape()[1]});
  Shape shape = x.v.shape();
  shape[1] = axes.most();
  if (shape[2] == 1 && !x.ends) {
    each([&](const Expr& array) { return axes.split(array); });
    const auto [values, last] = attend_to_one_token(tokens, axes.split(x.state), x.scale);
    return {reshape(values, shape), reshape(last, x.state.shape())};
  }
  const TokenChunks chunks(shape[2], x.ends, x.beta.has_value());
  each([&](const Expr& array) { return chunks.cut(axes.split(chunks.spread(array))); });
  const auto [values, last] =
      nn::attend_in_chunks(tokens, axes.split(x.state), x.scale, chunks.owners);
  return {chunks.gathered(values, axes.most()), reshape(last, x.state.shape())};
}

Nodes define_values(const Node& node) {
  const auto [values, state] = in_array_math(LinearOperands::of(node));
  return {values.node(), state.node()};
}

constexpr int differentiated_operands = 6;

Nodes define_gradients(const Node& node) {
  const auto cotangents = node.operands.end() - 2;
  const Node forward{kind::Composite{linear_name, define_values},
                     float32,
                     {},
                     {node.operands.begin(), cotangents}};
  std::vector<bool> wanted(differentiated_operands, true);
  wanted.resize(forward.operands.size());
  const std::vector<Gradient> flows = gradients_by_definition(
      forward, {{0, Expr(cotangents[0])}, {1, Expr(cotangents[1])}}, wanted);
  Nodes results;
  for (int i = 0; i < differentiated_operands; ++i) {
    const Node& of = *node.operands[i];
    results.push_back(flows[i].value_or(zeros(of.shape, cotangent_type(of.dtype))).node());
  }
  return results;
}

NodePtr composite(const kind::Composite& kind, const Exprs& operands) {
  Nodes nodes;
  for (const Expr& operand : operands) nodes.push_back(operand.node());
  return make_node(kind, float32, {}, std::move(nodes));
}

/// The backward pass makes the states again, so it keeps nothing but the operands.
LinearAttended as_composite(const LinearOperands& x) {
  const auto results_for = [](const LinearOperands& given) {
    const NodePtr node = composite({linear_name, define_values}, given.listed());
    Shape shape = given.v.shape();
    shape[1] = std::max(shape[1], given.q.shape()[1]);
    return Exprs{Expr(result_of(node, 0, given.v.dtype(), shape)),
                 Expr(result_of(node, 1, float32, given.state.shape()))};
  };
  const auto backward = [&](Exprs operands, const Exprs& cotangents) {
    operands.insert(operands.end(), cotangents.begin(), cotangents.end());
    const NodePtr node = composite({nn::linear_gradient_name, define_gradients}, operands);
    Exprs flows;
    for (int i = 0; i < differentiated_operands; ++i)
      flows.emplace_back(
          result_of(node, i, cotangent_type(operands[i].dtype()), operands[i].shape()));
    LinearOperands unscaled = x;
    unscaled.scale = ones({}, float32);
    flows.push_back(
        sum(x.in_sequences(widened(cotangents[0]) * widened(results_for(unscaled)[0]))));
    return flows;
  };
  const Exprs operands = x.listed();
  const Exprs results = with_rule({results_for(x), operands}, operands, backward);
  return {results[0], results[1]};
}

}  // namespace

Expr nn::LinearOperands::in_sequences(const Expr& x) const {
  return ends ? where(expand_dims(arange(v.shape()[2]), 1) < (*ends)[-1], x, 0) : x;
}

Exprs nn::LinearOperands::listed() const {
  const Expr absent = zeros({0}, float32);
  return {q,
          k,
          v,
          state,
          log_decay.value_or(absent),
          beta.value_or(absent),
          scale,
          ends.value_or(absent)};
}

LinearOperands nn::LinearOperands::of(const Node& node) {
  const Exprs x(node.operands.begin(), node.operands.end());
  const auto if_any = [&](int i) { return x[i].size() > 0 ? std::optional(x[i]) : std::nullopt; };
  return {x[0], x[1], x[2], x[3], if_any(4), if_any(5), x[6], if_any(7)};
}

LinearAttended linear_attention_with_state(const Expr& q, const Expr& k, const Expr& v,
                                           const LinearAttentionOptions& options) {
  nn::LinearTokens tokens{autocast(q), autocast(k), autocast(v)};
  const ScopedValue cast(autocast_type(), {});
  check_linear_tokens(tokens.q, tokens.k, tokens.v);
  const std::int64_t batch = v.shape()[0], heads = v.shape()[1], length = v.shape()[2];
  const std::int64_t size = k.shape()[3], value_size = v.shape()[3];
  const DType dtype = tokens.v.dtype(), wide = compute_type(dtype);

  const auto gate = [&](std::string_view what, const Expr& x) {
    return expand_dims(
        checked_operand(what, x, {batch, heads, length}, "batch, value heads, length"), -1);
  };
  if (options.beta) tokens.beta = gate("beta", *options.beta);
  if (const auto& x = options.log_decay; x && x->ndim() == 4) {
    const Shape shape{batch, heads, length, x->shape()[3] == 1 ? 1 : size};
    tokens.log_decay = checked_operand("log_decay", *x, shape, "batch, value heads, length, size");
  } else if (x) {
    tokens.log_decay = gate("log_decay", *x);
  }
  if (const auto& ends = options.ends) {
    require_integers(linear_name, "the ends", *ends);
    if (ends->ndim() != 1 || ends->size() == 0 || batch != 1) {
      fail("{}: the ends {} and v {} must be [sequences], of one or more, and a batch of one",
           linear_name, ends->shape(), v.shape());
    }
  }
  const Shape state_shape{options.ends ? options.ends->size() : batch, heads, size, value_size};
  const Expr state =
      converted(checked_operand("the state", options.state.value_or(zeros(state_shape, wide)),
                                state_shape, "sequences, value heads, size, value size"),
                wide);
  const Expr given_scale = options.scale.value_or(1 / std::sqrt(std::max<double>(size, 1)));
  if (given_scale.size() != 1) {
    fail("{}: the scale must be a scalar, not of shape {}", linear_name, given_scale.shape());
  }
  const Expr scale = reshape(converted(given_scale, wide), {});

  const LinearOperands operands{
      tokens.q,
      tokens.k,
      tokens.v,
      state,
      tokens.log_decay,
      tokens.beta,
      scale,
      options.ends ? std::optional(checked_ends(*options.ends, length, OutOfRange::sequence_end))
                   : std::nullopt};
  if (k.size() == 0 || v.size() == 0)
    return {zeros({batch, std::max(heads, q.shape()[1]), length, value_size}, dtype), state};
  const bool is_one_token = length == 1 && !options.ends;
  return itemsize(dtype) == 2 && !is_one_token ? as_composite(operands) : in_array_math(operands);
}

}  // namespace warpfuse
