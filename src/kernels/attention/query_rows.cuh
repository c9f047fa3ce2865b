// Attention's arithmetic between and after its matmuls, for a warp's 16 queries: the user's rules,
// the softmax and the results. It is the same on every GPU.
#pragma once

#include "softmax.cuh"
#include "staged.cuh"

namespace wf {

template <class Body>
concept AttentionBody =
    ScoresBody<Body> && requires(const Body& body, typename Body::At at, Staged<Body, 1> staged) {
      needs(body.score(at, staged, nullptr), body.partial_score(at, staged, nullptr),
            body.visible(at, staged), body.value_scale(at), body.page(at), body.length(at),
            body.query_end(at), body.q, body.k, body.v, body.tile_rows, body.tile_keys,
            body.head_steps, body.value_columns, body.paged, body.packed, body.widens, body.stages,
            body.reads_by_key, body.parts, body.blind_is_nan, body.pieces, body.latent,
            body.has_follower, body.held_steps);
    };

template <class Body>
struct QueryRows {
  using At = typename Body::At;
  using Pair = PerElement<float, 2>;
  static constexpr int keys = Body::tile_keys;
  using Scores = Accumulator<keys>;
  using Weighting = WeightingOf<Body>;

  const Body& body;
  const unsigned warp;  // which 16 of the tile's rows these are

  // Of the current item, and of this thread's two rows.
  int batch, length;
  RowVector<int> heads, positions;

  WF_DEVICE int row(int r) const { return row_of(warp, r); }
  WF_DEVICE int token_of(int r) const {
    return Body::packed ? body.group.quotient(row(r)) : row(r);
  }
  WF_DEVICE int head_of(int r) const { return Body::packed ? body.group.remainder(row(r)) : 0; }

  WF_DEVICE void begin(const Item& item) {
    batch = item.batch;
    length = item.length;
    WF_UNROLL for (int r = 0; r < 2; ++r) {  // a row with no query pretends to be one that has
      heads[r] = item.head + head_of(r);
      positions[r] = maximum(item.position + minimum(token_of(r), item.tokens - 1), 0);
    }
  }

  // ---- From scores to weights. A `buffer` has what is staged for the tile.

  /// Replaces each pair of scores with `change(at, staged, pair)`. The tile starts at key `first`.
  WF_DEVICE void change_pairs(Scores& scores, int first, const char* buffer, auto change) const {
    // Where the rows cannot be seen to share their keys, `key - query` takes one addition for each
    // score. Where they can, they share what is looked up by key, which saves more.
    RowVector<int> starts;
    WF_UNROLL for (int& start : starts) {
      start = Cell<keys>{0}.column(first);
      if constexpr (!Body::reads_by_key) start = opaque(start);
    }
    WF_UNROLL for (const auto pair : scores.pairs()) {
      const int r = pair.own_row();
      const Pair changed = change(score_at<Body>(batch, heads[r], positions[r],
                                                 starts[r] + 8 * pair.block(), whole_pack<2>),
                                  Staged<Body, 2>{buffer, pair.row(warp), pair.column()},
                                  Pair{scores[pair], scores[pair.right()]});
      scores[pair] = changed[0];
      scores[pair.right()] = changed[1];
    }
  }

  /// Keys past the end pretend to be the last, so that the user's loads need no branch.
  WF_DEVICE At clamped(int first, Cell<keys> cell) const {
    const int key = minimum(cell.column(first), maximum(length - 1, 0));
    return score_at<Body>(batch, heads[cell.own_row()], positions[cell.own_row()], key);
  }

  WF_DEVICE Staged<Body, 1> staged(const char* buffer, int first, Cell<keys> cell) const {
    return {buffer, cell.row(warp), minimum(cell.column(), maximum(length - 1 - first, 0))};
  }

  WF_DEVICE CellMask<keys> find_visible(int first, const char* buffer) const {
    CellMask<keys> visible;
    WF_UNROLL for (const auto cell : Scores::cells()) {
      if (body.visible(clamped(first, cell), staged(buffer, first, cell))[0]) visible.set(cell);
    }
    visible.keep_columns_before(length, first);
    return visible;
  }

  /// A `tile` is 4 × its first key + its flags.
  WF_DEVICE void apply_rules(Scores& scores, int tile, const CellMask<keys>& visible,
                             const char* buffer) const {
    if ((tile & partly_hidden) != 0) {
      WF_UNROLL for (const auto cell : scores.cells()) {
        const Pair one{scores[cell]};
        const float score =
            body.partial_score(clamped(tile / 4, cell), staged(buffer, tile / 4, cell), &one)[0];
        scores[cell] = visible.has(cell) ? score : Weighting::hidden();
      }
    } else {
      change_pairs(scores, tile / 4, buffer,
                   [&](const At& at, auto data, Pair pair) { return body.score(at, data, &pair); });
    }
  }

  /// What comes after the softmax. Dropout's factor waits for `store`.
  WF_DEVICE void apply_factors(Scores& scores, int tile) const {
    if constexpr (Body::drops) {
      TradedMask<keys, false> kept;
      const Dropout<Body> dropout{body};
      kept.fill([&](int r, int key) {
        return dropout.kept_keys(batch, heads[r], positions[r], tile / 4 + key);
      });
      WF_UNROLL for (const auto cell : scores.cells()) scores[cell] =
          kept.has(cell) ? scores[cell] : 0;
    } else if (Body::has_factor && tile / 4 + keys > length) {
      WF_UNROLL for (const auto cell : scores.cells()) {
        const Pair one{scores[cell]};
        const float weight = body.weight(clamped(tile / 4, cell), &one)[0];
        scores[cell] = cell.column(tile / 4) < length ? weight : 0;
      }
    } else {
      change_pairs(scores, tile / 4, nullptr,
                   [&](const At& at, auto, Pair pair) { return body.weight(at, &pair); });
    }
  }

  /// Rounds the terms for the tensor cores. `piece(i)` is where each of their pieces goes.
  static WF_DEVICE void split(Scores& terms, auto piece) {
    WF_UNROLL for (int i = 0; i < Body::pieces; ++i) {
      piece(i).convert(terms);
      if (i + 1 < Body::pieces) piece(i).subtract_from(terms);
    }
  }

  // ---- Results

  /// Of an item that may have met a `bad` page.
  WF_DEVICE void store(const auto& output, const Item& of, const Weighting& finished, bool bad,
                       int first_column = 0) const {
    const int quad = quad_lane();
    const float nan = bit_cast<float>(0x7fffffffU), nothing = Body::blind_is_nan ? nan : 0;
    WF_UNROLL for (int r = 0; r < 2; ++r) {
      const bool exists = token_of(r) < of.tokens;
      const float total = bad ? nan : finished.total(r);
      const bool blind = total == 0 || (Body::paged && of.position + token_of(r) < 0);
      const At at = score_at<Body>(of.batch, of.head + head_of(r), 0, 0);
      float factor = fast_reciprocal(total) * body.value_scale(at)[0];
      if constexpr (Body::drops) factor *= dropout_factor(body);
      const auto place = [&](const long long (&strides)[4]) {
        return of.part * strides[0] + of.batch * strides[1] +
               (of.token + token_of(r)) * strides[2] + (of.head + head_of(r)) * strides[3];
      };
      const float peak = blind ? extreme<float, false>() : finished.peak[r];
      const float log_total = blind ? 0 : fast_log2(total) * 0.69314718F;
      if (Body::keeps_lse && first_column == 0 && exists && quad == 0) {
        write(body.lse + place(body.lse_strides), peak * body.natural_scale + log_total);
      }
      if (Body::keeps_softmax && first_column == 0 && exists && quad < 2) {
        const long long array = quad * body.parts.divisor * body.softmax_strides[0];
        write(body.softmax + array + place(body.softmax_strides), quad == 0 ? peak : log_total);
      }
      output.store_row(r, body.out + place(body.out_strides) + first_column,
                       exists ? body.value_size - first_column : 0,
                       [&](float sum) { return blind ? nothing : sum * factor; });
    }
  }
};

}  // namespace wf
