// Rows are a chunk's tokens, and S is the state that enters it. Q⁺ and K⁺ have the decay since the
// chunk's start, and K⁻ that until its end, e being all of it. A and L are the lower triangles of
// Q Kᵀ and K Kᵀ, with the decay between each pair. With T = (I + beta L)⁻¹ beta, or I for no beta:
//
//   S' = e S + K⁻ᵀ T (V - K⁺ S)        O = Q⁺ S + A T (V - K⁺ S)
//
// Without beta, K⁺ S drops out. Every exponent is a sum of log decays, so no factor exceeds 1.
#include "nn/linear_chunks.hpp"

#include "gradient/custom.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "warpfuse/iterate.hpp"

namespace warpfuse::nn {
namespace {

/// A thread's registers hold a column of such a block, and its products still suit tensor cores.
constexpr std::int64_t small_block = 32;
/// Its exponential is 0 in any type, and it keeps -inf out of the sums.
constexpr double least_log_decay = -1024;
/// Sums of 256 multiples of this, down to `least_log_decay` each, are exact in float32.
constexpr double exact_grain = 1.0 / 64;

/// The rows' and the columns' numbers in a square.
std::pair<Expr, Expr> square_places(std::int64_t side) {
  const Expr places = arange(0, side, 1, int32);
  return {expand_dims(places, 1), places};
}

/// Wide, of operands in the type of `b`.
Expr narrow_product(const Expr& a, const Expr& b) {
  return widened(matmul(converted(a, b.dtype()), b));
}

/// The decay between the tokens of each chunk.
class ChunkDecay {
 public:
  ChunkDecay(const std::optional<Expr>& log_decay, const Expr& k)
      : wide_(compute_type(k.dtype())), length_(rows_in(k)) {
    if (!log_decay) return;
    log_ = where(*log_decay < least_log_decay, least_log_decay, *log_decay);
    by_channel_ = log_->shape().back() > 1;
  }

  /// Factors for each token's row.
  Expr since_start() const { return factors(j_ <= i_); }
  Expr until_end() const { return factors(j_ > i_); }
  /// A wide factor for the state's rows.
  Expr whole(const Expr& v) const {
    return log_ ? exp(sum(*log_, -2, true)).mT() : ones(with_matrix(batch_of(v), 1, 1), wide_);
  }

  /// The lower triangles of `q @ kᵀ` and, without its diagonal, of `k @ kᵀ`, with the decay between
  /// each pair of tokens.
  std::pair<Expr, Expr> pairs(const Expr& q, const Expr& k) const {
    if (by_channel_) return pairs_by_halves(q, k);
    const Expr decay = log_ ? exp(between()) : 1;
    return {where(j_ <= i_, narrow_product(q, k.mT()) * decay, 0),
            where(j_ < i_, narrow_product(k, k.mT()) * decay, 0)};
  }

 private:
  /// For each token i, the sum of `terms` over the tokens j that `counts`.
  Expr sums(const Expr& terms, const Expr& counts) const {
    return by_channel_ ? matmul(converted(counts, wide_), terms)
                       : sum(where(counts, terms.mT(), 0), -1, true);
  }

  Expr factors(const Expr& counts) const { return log_ ? exp(sums(*log_, counts)) : 1; }

  /// The log decay from token j to a later token i, and else 0. Prefix sums would lose it after a
  /// steep decay, so their large part is made exact.
  Expr between() const {
    const Expr coarse = stop_gradient(round(*log_ * (1 / exact_grain)) * exact_grain);
    const Expr high = sums(coarse, j_ <= i_), low = sums(*log_ - coarse, j_ <= i_);
    return where(j_ < i_, (high - high.mT()) + (low - low.mT()), 0);
  }

  /// A decay for each channel must be inside the product. Any pair of tokens lies in the two halves
  /// of one aligned run, and both are decayed to that run's middle. So each length of run takes one
  /// product.
  std::pair<Expr, Expr> pairs_by_halves(const Expr& q, const Expr& k) const {
    Expr of_queries = where(i_ == j_, sum(q * k, -1, true), 0), of_keys = 0;
    for (std::int64_t half = 1; half < length_; half *= 2) {
      const Expr is_late = (i_ & half) != 0;
      const Expr to_middle = factors(((i_ ^ j_) < half) & (is_late == (j_ <= i_)));
      // Short runs need only the blocks on the diagonal.
      const std::int64_t side = std::min(std::max(2 * half, small_block), length_);
      const auto in_blocks = [&](const Expr& x) {
        const Expr decayed = x * to_middle;
        Shape batch = batch_of(decayed);
        batch.push_back(length_ / side);
        return reshape(decayed, with_matrix(batch, side, k.shape().back()));
      };
      const Expr keys = in_blocks(k);
      const auto split_pairs = [&](const Expr& x) {
        const Expr blocks = matmul(x, keys.mT());
        const Shape batch(blocks.shape().begin(), blocks.shape().end() - 3);
        const Expr rows = reshape(blocks, with_matrix(batch, length_, side));
        return where(is_late & ((i_ ^ j_ ^ half) < half), tile(rows, {1, length_ / side}), 0);
      };
      of_queries += split_pairs(in_blocks(q));
      of_keys += split_pairs(keys);
    }
    return {of_queries, of_keys};
  }

  DType wide_;
  std::int64_t length_;
  Expr i_ = square_places(length_).first, j_ = square_places(length_).second;
  std::optional<Expr> log_;
  bool by_channel_ = false;
};

/// (I + lower)⁻¹ by forward substitution, row after row. The state has a column in each of its
/// rows.
Expr substituted(const Expr& lower) {
  const Expr places = square_places(rows_in(lower)).second;
  const DType wide = compute_type(lower.dtype());
  const auto step = [&](const Exprs& columns, const Exprs& x) {
    const Expr is_due = places == x[1];
    const Expr row = astype(is_due, wide) - sum(columns[0] * expand_dims(widened(x[0]), 1), -1);
    return Stepped{{where(is_due, expand_dims(row, -1), columns[0])},
                   {converted(row, lower.dtype())}};
  };
  const Stepped all = scan(step, {zeros(lower.shape(), wide)}, {moveaxis(lower, 1, 0), places});
  return moveaxis(all.records[0], 0, 1);
}

/// (I + lower)⁻¹ for [count, side, side], from the inverses of its halves. A series in the powers
/// of `lower` would overflow with repeated keys.
Expr unit_inverse(const Expr& lower) {
  const std::int64_t half = rows_in(lower) / 2;
  if (2 * half <= small_block) return substituted(lower);
  const Slice all, early{0, half}, late{half};
  const Expr halves = stack({lower(all, early, early), lower(all, late, late)}, 1);
  const Expr both = reshape(unit_inverse(reshape(halves, {-1, half, half})), halves.shape());
  const Expr first = both(all, 0), second = both(all, 1);
  const Expr corner = -matmul(second, matmul(lower(all, late, early), first));
  return concat({concat({first, zeros_like(first)}, -1), concat({corner, second}, -1)}, -2);
}

/// `x @ (I + lower)⁻¹`. No gradient passes through the steps of the inversion.
Expr times_inverse(const Expr& x, const Expr& lower, const Expr& inverse) {
  const Expr solved = matmul(x, inverse);
  const Expr each = broadcast_to(lower, with_matrix(batch_of(x), rows_in(lower), rows_in(lower)));
  return with_rule({{solved}, {solved, inverse}}, {x, each},
                   [](const Exprs& kept, const Exprs& cotangents) {
                     const Expr flow = matmul(cotangents[0], kept[1].mT());
                     return Exprs{flow, -matmul(kept[0].mT(), flow)};
                   })[0];
}

}  // namespace

LinearAttended attend_in_chunks(const LinearTokens& tokens, const Expr& initial, const Expr& scale,
                                const std::optional<ChunkOwners>& owners) {
  const auto& [q, k, v, log_decay, beta] = tokens;
  const auto narrow = [dtype = v.dtype()](const Expr& x) { return converted(x, dtype); };
  const ChunkDecay decay(log_decay, k);
  const auto [query_pairs, key_pairs] = decay.pairs(q, k);
  const Expr since_start = decay.since_start();
  Expr scores = narrow(scale * query_pairs);
  Expr writes = narrow(k * decay.until_end()).mT();
  Expr values = v;
  std::optional<Expr> reads, mixed;
  if (beta) {
    const Expr lower = narrow(*beta * key_pairs);
    const std::int64_t side = rows_in(lower);
    const Expr inverse = reshape(unit_inverse(reshape(lower, {-1, side, side})), lower.shape());
    const auto solved = [&](const Expr& x) {
      const Shape batch = broadcast_shapes({batch_of(x), batch_of(v)});
      return times_inverse(broadcast_to(x, with_matrix(batch, rows_in(x), side)), lower, inverse);
    };
    scores = solved(scores);
    writes = solved(writes);
    values = narrow(*beta * widened(v));
    reads = narrow(-*beta * since_start * k);
    mixed = matmul(writes, *reads);
  }
  const ChunkStates states =
      carry_states(initial, {decay.whole(v), matmul(writes, values), mixed}, owners);
  if (reads) values = narrow(widened(values) + narrow_product(*reads, states.entering));
  const Expr recalled = narrow_product(scale * since_start * q, states.entering);
  return {narrow(recalled + narrow_product(scores, values)), states.last};
}

}  // namespace warpfuse::nn
