// Attention with any mask and any score.
#pragma once

#include <functional>
#include <optional>
#include <variant>

#include "warpfuse/expr.hpp"

namespace warpfuse {

/// Whether query `i` sees key `j`, in batch entry `b` and query head `h`. The four are int64
/// scalars. The function is ordinary array math, and may index any array.
using Mask = std::function<Expr(Expr b, Expr h, Expr i, Expr j)>;
/// What the softmax takes in place of `s`, the scaled product of a query and a key.
using Score = std::function<Expr(Expr s, Expr b, Expr h, Expr i, Expr j)>;

struct AttentionOptions {
  /// A function, or a bool array that broadcasts to [batch, heads, queries, keys].
  std::variant<std::monostate, Mask, Expr> mask = {};
  Score score = {};
  std::optional<Expr> scale = std::nullopt;  // by default, 1 / sqrt(head size)
  /// The share of the weights that are zeroed. With no seed, each run draws anew.
  std::optional<Expr> dropout = std::nullopt;
  std::optional<Expr> seed = std::nullopt;
};

/// A query that sees no key gives zeros, and a log-sum-exp of -inf.
struct Attended {
  Expr values;
  Expr lse;  // of each query's scores: float32, or float64 for float64
};

/// `q` is [batch, heads, queries, size], `k` [batch, key heads, keys, size] and `v`
/// [batch, key heads, keys, value size]. Each key head serves a run of query heads.
Attended attention_with_lse(const Expr& q, const Expr& k, const Expr& v,
                            const AttentionOptions& options = {});
inline Expr attention(const Expr& q, const Expr& k, const Expr& v,
                      const AttentionOptions& options = {}) {
  return attention_with_lse(q, k, v, options).values;
}

/// A cache of keys and values in pages, [page, slot, key heads, size]. They have the queries'
/// type, or are both FP8.
struct PagedCache {
  Expr keys;
  Expr values;
  Expr page_table;  // [sequences, pages]: each sequence's pages, in order
  Expr lengths;     // [sequences]: its keys, those of this call's queries included
  /// What the stored keys and values are multiplied by: a scalar, or one for each key head.
  std::optional<Expr> key_scale = std::nullopt;
  std::optional<Expr> value_scale = std::nullopt;
};

/// `q` is [tokens, heads, size]. Sequence b has the tokens up to `query_ends[b]`, or by default an
/// equal share, and they are its last positions. Tokens after the last end give zeros.
Attended paged_attention_with_lse(const Expr& q, const PagedCache& cache,
                                  const std::optional<Expr>& query_ends = std::nullopt,
                                  const AttentionOptions& options = {});
inline Expr paged_attention(const Expr& q, const PagedCache& cache,
                            const std::optional<Expr>& query_ends = std::nullopt,
                            const AttentionOptions& options = {}) {
  return paged_attention_with_lse(q, cache, query_ends, options).values;
}

/// What both show, what either shows, and what one hides.
inline Mask operator&(const Mask& first, const Mask& second) {
  return [=](Expr b, Expr h, Expr i, Expr j) { return first(b, h, i, j) & second(b, h, i, j); };
}
inline Mask operator|(const Mask& first, const Mask& second) {
  return [=](Expr b, Expr h, Expr i, Expr j) { return first(b, h, i, j) | second(b, h, i, j); };
}
inline Mask operator~(const Mask& mask) {
  return [=](Expr b, Expr h, Expr i, Expr j) { return ~mask(b, h, i, j); };
}

namespace masks {

/// Query i sees keys up to i + offset. An offset of keys - queries aligns the two at their ends.
inline Mask causal(const Expr& offset = 0) {
  return [=](Expr, Expr, Expr i, Expr j) { return j <= i + offset; };
}
/// The last `width` of the keys that `causal` shows.
inline Mask sliding_window(const Expr& width, const Expr& offset = 0) {
  return [=](Expr, Expr, Expr i, Expr j) { return (j <= i + offset) & (i + offset - j < width); };
}
/// Causal, but that all see the first `length` keys: a scalar, or one for each batch entry.
inline Mask prefix(const Expr& length) {
  return [=](Expr b, Expr, Expr i, Expr j) {
    return (j <= i) | (j < (length.ndim() == 0 ? length : length[b]));
  };
}
/// A query sees the keys of its own document. `ids` is [batch, length].
inline Mask documents(const Expr& ids) {
  return [=](Expr b, Expr, Expr i, Expr j) { return ids(b, i) == ids(b, j); };
}
/// Hides the keys from `lengths[b]` on.
inline Mask key_padding(const Expr& lengths) {
  return [=](Expr b, Expr, Expr, Expr j) { return j < lengths[b]; };
}
/// `first & second`, which two lambdas cannot spell.
inline Mask both(const Mask& first, const Mask& second) { return first & second; }

}  // namespace masks
}  // namespace warpfuse
