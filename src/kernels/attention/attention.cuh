// The attention skeleton, after FlashAttention-3 (Shah and others, 2024). Blocks are persistent and
// warp-specialised: producer warps find and load the tiles that matter (attention_producer.cuh),
// and each consumer warpgroup takes 64 queries of them.
//
// Step i starts two matmuls: scores = q keys[i], and output += weights[i - 1] values[i - 1]. The
// softmax of the first runs during the second, and during those of the other consumers, which take
// turns at the tensor cores (ping-pong). Steps run on from one item into the next with no gap.
#pragma once

#include "attention_producer.cuh"
#include "softmax.cuh"
#include "widener.cuh"

namespace wf {

template <class Body>
concept AttentionBody = ScoresBody<Body> && requires(const Body& body, typename Body::At at,
                                                     Staged<Body, 1> staged) {
  needs(body.score(at, staged, nullptr), body.partial_score(at, staged, nullptr),
        body.visible(at, staged), body.value_scale(at), body.page(at), body.length(at),
        body.query_end(at), body.q, body.k, body.v, body.tile_rows, body.tile_keys, body.head_steps,
        body.value_columns, body.paged, body.packed, body.widens, body.stages, body.parts);
};

template <class Body>
struct Consumer {
  using Shared = AttentionShared<Body>;
  using At = typename Body::At;
  using Pair = PerElement<float, 2>;
  static constexpr int warpgroups = Body::tile_rows / 64;
  static constexpr int keys = Body::tile_keys;

  const Body& body;
  Shared& shared;
  const unsigned warp;  // among the consumers
  // Were these members, the compiler would put the whole struct in local memory.
  Accumulator<keys>& scores;
  RegisterOperand<typename Body::Weight, keys>& weights;  // the last tile's terms
  Accumulator<Body::value_columns>& output;

  Cursor<Body::query_depth> next_queries;
  Cursor<Body::depth> next_keys;
  Cursor<Body::depth> next_values;
  Cursor<Body::staged_depth> next_staged;
  unsigned items_begun = 0;

  // Of the current item, and of this thread's two rows.
  int batch, length;
  RowVector<int> heads, positions;
  Softmax softmax;

  WF_DEVICE Item item(unsigned number) const {
    return read(shared.items + number % Shared::remembered_items);
  }
  WF_DEVICE int row(int r) const { return row_of(warp, r); }
  WF_DEVICE int token_of(int r) const {
    return Body::packed ? body.group.quotient(row(r)) : row(r);
  }
  WF_DEVICE int head_of(int r) const { return Body::packed ? body.group.remainder(row(r)) : 0; }

  /// Returns false when there are no more.
  WF_DEVICE bool begin_item() {
    shared.query_ring.wait_until_full(next_queries);
    const Item next = item(items_begun++);
    batch = next.batch;
    length = next.length;
    WF_UNROLL for (int r = 0; r < 2; ++r) {  // a row with no query pretends to be one that has
      heads[r] = next.head + head_of(r);
      positions[r] = maximum(next.position + minimum(token_of(r), next.tokens - 1), 0);
    }
    softmax = {};
    return from_first_lane(next.tokens) > 0;
  }

  // ---- Matmuls

  /// Returns what the producer says of the tile.
  WF_DEVICE int wait_for_keys() {
    shared.key_ring.wait_until_full(next_keys);
    return from_first_lane(lane_index() == 0 ? read(shared.tiles + next_keys.slot) : 0);
  }

  WF_DEVICE void start_scores() {
    const auto q = shared.queries[next_queries.slot].address().after_rows(warp / 4 * 64);
    const auto k = shared.keys[next_keys.slot].address();
    Mma::fence(scores, output, weights);  // those of both matmuls, before the first starts
    Mma::multiply_rows(scores, q, k);
    Mma::commit();
  }

  WF_DEVICE void start_output(bool accumulate) {
    shared.value_ring.wait_until_full(next_values);
    const auto v = transposed(shared.values[next_values.slot].address());
    Mma::fence();
    // An instruction must fit the registers that a thread starts with: 128, if others widen.
    constexpr int columns = Body::value_columns;
    constexpr int width = !Body::widens ? columns : columns % 128 == 0 ? 128 : 64;
    WF_UNROLL for (int step = 0; step < keys / 16; ++step) {
      WF_UNROLL for (int first = 0; first < columns; first += width) {
        Mma::multiply_step(output.template slice<width>(first), weights,
                           v.template slice<width>(first), step, accumulate);
      }
    }
    Mma::commit();
  }

  WF_DEVICE void end_output() {
    Mma::wait(output, weights);
    shared.value_ring.release(next_values.slot);
    next_values.advance();
  }

  // ---- From scores to weights

  template <int Count>
  WF_DEVICE Staged<Body, Count> staged(Cell<keys> cell) const {
    return {shared.staged[next_staged.slot], cell.row(warp), cell.column()};
  }

  /// Replaces each pair of scores with `change(at, staged, pair)`. The tile starts at key `first`.
  WF_DEVICE void change_pairs(int first, auto change) {
    WF_UNROLL for (const auto pair : scores.pairs()) {
      const int r = pair.own_row();
      const Pair changed =
          change(score_at<Body>(batch, heads[r], positions[r], pair.column(first), whole_pack<2>),
                 staged<2>(pair), Pair{scores[pair], scores[pair.right()]});
      scores[pair] = changed[0];
      scores[pair.right()] = changed[1];
    }
  }

  /// Keys past the end pretend to be the last, so that the user's loads need no branch.
  WF_DEVICE At clamped(int first, Cell<keys> cell) const {
    const int key = minimum(cell.column(first), maximum(length - 1, 0));
    return score_at<Body>(batch, heads[cell.own_row()], positions[cell.own_row()], key);
  }

  /// The mask needs no scores, so it runs while the tensor cores make them.
  WF_DEVICE CellMask<keys> find_visible(int first) const {
    CellMask<keys> visible;
    WF_UNROLL for (const auto cell : scores.cells()) {
      if (body.visible(clamped(first, cell), staged<1>(cell))[0]) visible.set(cell);
    }
    visible.keep_columns_before(length, first);
    return visible;
  }

  /// `Later` matmuls were started after the scores.
  template <int Later>
  WF_DEVICE void end_scores(int tile, RowVector<float>& rescale) {
    if (is_staged<Body>(tile)) shared.staged_ring.wait_until_full(next_staged);
    const auto visible = (tile & partly_hidden) != 0 ? find_visible(tile / 4) : CellMask<keys>{};
    Mma::wait<Later>(scores);
    shared.key_ring.release(next_keys.slot);
    next_keys.advance();
    if ((tile & ends_item) != 0) {
      shared.query_ring.release_by_thread(next_queries.slot);
      next_queries.advance();
    }
    if ((tile & partly_hidden) != 0) {
      WF_UNROLL for (const auto cell : scores.cells()) {
        const Pair one{scores[cell]};
        const float score = body.partial_score(clamped(tile / 4, cell), staged<1>(cell), &one)[0];
        scores[cell] = visible.has(cell) ? score : extreme<float, false>();
      }
    } else {
      change_pairs(tile / 4,
                   [&](const At& at, auto data, Pair pair) { return body.score(at, data, &pair); });
    }
    if (is_staged<Body>(tile)) {
      shared.staged_ring.release_by_thread(next_staged.slot);
      next_staged.advance();
    }
    softmax.add(scores, body.scale, rescale);
    change_pairs(tile / 4, [&](const At& at, auto, Pair pair) { return body.weight(at, &pair); });
  }

  // ---- Results

  WF_DEVICE void write_results(unsigned number, const Softmax& finished) const {
    const Item of = item(number);
    const bool bad = Body::paged && read(shared.bad_pages + number % Shared::remembered_items) != 0;
    const int quad = quad_lane();
    WF_UNROLL for (int r = 0; r < 2; ++r) {
      const bool exists = token_of(r) < of.tokens;
      const float total = bad ? bit_cast<float>(0x7fffffffU) : finished.total(r);
      const bool blind = total == 0 || (Body::paged && of.position + token_of(r) < 0);
      const At at = score_at<Body>(of.batch, of.head + head_of(r), 0, 0);
      const float factor = fast_reciprocal(total) * body.value_scale(at)[0];
      const auto place = [&](const long long (&strides)[4]) {
        return of.part * strides[0] + of.batch * strides[1] +
               (of.token + token_of(r)) * strides[2] + (of.head + head_of(r)) * strides[3];
      };
      const float peak = blind ? extreme<float, false>() : finished.peak[r];
      const float log_total = blind ? 0 : fast_log2(total) * 0.69314718F;
      if (Body::keeps_lse && exists && quad == 0) {
        write(body.lse + place(body.lse_strides), peak * body.natural_scale + log_total);
      }
      if (Body::keeps_softmax && exists && quad < 2) {
        const long long array = quad * body.parts.divisor * body.softmax_strides[0];
        write(body.softmax + array + place(body.softmax_strides), quad == 0 ? peak : log_total);
      }
      output.store_row(r, body.out + place(body.out_strides), exists ? body.value_size : 0,
                       [&](float sum) { return blind ? 0 : sum * factor; });
    }
  }

  // ---- The loop

  WF_DEVICE void wait_for_turn() const {
    if constexpr (warpgroups > 1) sync_named(1 + warp / 4, 256);
  }
  WF_DEVICE void pass_turn() const {
    if constexpr (warpgroups > 1) arrive_named(1 + (warp / 4 + 1) % warpgroups, 256);
  }

  WF_DEVICE void run() {
    if (warp / 4 == warpgroups - 1) pass_turn();
    if (!begin_item()) return;
    // The first step has no weights yet. Folding it into the loop costs 4 to 12% on an H200.
    RowVector<float> rescale;
    int tile = wait_for_keys();
    start_scores();
    end_scores<0>(tile, rescale);
    weights.convert(scores);

    bool accumulate = false;  // whether `output` belongs to the item of `weights`
    Softmax finished;
    while (true) {
      const bool ended = (tile & ends_item) != 0;
      if (ended) {
        finished = softmax;
        if (!begin_item()) break;
      }
      tile = wait_for_keys();
      wait_for_turn();
      start_scores();
      start_output(accumulate);
      pass_turn();
      end_scores<1>(tile, rescale);
      end_output();
      weights.convert(scores);

      accumulate = !ended;
      if (ended) {
        write_results(items_begun - 2, finished);
      } else if (vote(rescale[0] != 1 || rescale[1] != 1) != 0) {
        output.scale_rows(rescale);
      }
    }
    start_output(accumulate);
    end_output();
    write_results(items_begun - 2, finished);
  }
};

template <class Body>
WF_DEVICE void consume(const Body& body, AttentionShared<Body>& shared, unsigned warp) {
  Accumulator<Body::tile_keys> scores;
  RegisterOperand<typename Body::Weight, Body::tile_keys> weights;
  Accumulator<Body::value_columns> output;
  Consumer<Body>{body, shared, warp, scores, weights, output}.run();
}

template <AttentionBody Body>
WF_DEVICE void run_attention(const Body& body) {
  constexpr int warpgroups = Consumer<Body>::warpgroups;
  auto& shared = *reinterpret_cast<AttentionShared<Body>*>(shared_memory());
  static_assert(sizeof(shared) <= Body::shared_bytes);
  set_up_barriers([&] {
    shared.query_ring.initialize(128 * warpgroups);
    shared.key_ring.initialize(4 * warpgroups);
    shared.value_ring.initialize(4 * warpgroups);
    shared.staged_ring.initialize(128 * warpgroups, 2 * warp_size);
  });
  if (const unsigned warp = warp_index(); warp < 4) {
    if constexpr (warpgroups > 1) give_up_registers<warpgroups == 2 ? 24 : 32>();
    using Fetcher = Producer<Body, AttentionShared<Body>>;
    if (warp < Fetcher::warps) Fetcher{body, shared, shared, warp}.run();
  } else {
    if constexpr (warpgroups > 1) take_registers<warpgroups == 2 ? 240 : 160>();
    consume(body, shared, warp - 4);
  }
}

/// The same for FP8 keys and values, with 64 queries: the last two warpgroups widen.
template <AttentionBody Body>
WF_DEVICE void run_widening_attention(const Body& body) {
  static_assert(Body::tile_rows == 64 && !Body::stages);
  auto& narrow = *reinterpret_cast<NarrowShared<Body>*>(shared_memory());
  static_assert(sizeof(narrow) <= Body::shared_bytes);
  auto& shared = narrow.wide;
  set_up_barriers([&] {
    shared.query_ring.initialize(128);
    shared.key_ring.initialize(4, 4), shared.value_ring.initialize(4, 4);
    narrow.key_ring.initialize(4), narrow.value_ring.initialize(4);
  });
  if (const unsigned warp = warp_index(); warp < 4) {
    give_up_registers<48>();
    using Fetcher = Producer<Body, NarrowShared<Body>>;
    if (warp < Fetcher::warps) Fetcher{body, shared, narrow, warp}.run();
  } else if (warp < 8) {
    take_registers<256>();
    consume(body, shared, warp - 4);
  } else if (warp < 12) {
    widen(narrow.key_ring, narrow.keys, narrow.tiles, shared.key_ring, shared.keys, shared.tiles);
  } else {
    widen(narrow.value_ring, narrow.values, narrow.value_tiles, shared.value_ring, shared.values);
  }
}

}  // namespace wf
