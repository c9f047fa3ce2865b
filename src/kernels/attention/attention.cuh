// The attention skeleton. Each block stays on its SM. A few warps find and fetch the tiles that
// matter (attention_producer.cuh), and each further warpgroup takes 64 queries of them.
//
// A step multiplies the queries by one tile's keys, and the tile before's weights by its values.
// The softmax of the first product runs during the second, and during those of the other
// warpgroups, which take turns at the tensor cores. Steps run on from one item into the next with
// no gap.
//
// The body supplies the user's functions: `score` for tiles that are wholly visible, `visible` and
// `partial_score` for the others, and `weight`.
#pragma once

#include "attention_producer.cuh"
#include "softmax.cuh"
#include "widener.cuh"

namespace wf {

template <class Body>
struct Consumer {
  using Shared = AttentionShared<Body>;
  using Element = typename Body::Element;
  using Weight = typename Body::Weight;  // and the values, as the tensor cores take them
  using At = typename Body::At;
  using Pair = PerLane<float, 2>;
  static constexpr bool brain_float = is_same<Element, bfloat16>;
  static constexpr int warpgroups = Body::tile_rows / 64;
  static constexpr int keys = Body::tile_keys;

  const Body& body;
  Shared& shared;
  const unsigned warp;  // among the consumers
  // Were these members, the compiler would put the whole struct in local memory.
  float (&scores)[keys / 2];
  unsigned (&weights)[keys / 16][4];  // the last tile's terms, as the tensor cores take them
  float (&sums)[Body::value_columns / 2];

  Cursor<Body::query_depth> next_queries;
  Cursor<Body::depth> next_keys;
  Cursor<Body::depth> next_values;
  Cursor<Body::staged_depth> next_staged;
  unsigned items_begun = 0;

  // Of the current item, and of this thread's two rows.
  int batch, length, heads[2], positions[2];
  Softmax softmax;

  WF_DEVICE Item item(unsigned number) const {
    return read(shared.items + number % Shared::remembered_items);
  }
  WF_DEVICE int row_of(int r) const { return warp * 16 + lane_index() / 4 + 8 * r; }
  WF_DEVICE int token_of(int r) const {
    return Body::packed ? body.group.quotient(row_of(r)) : row_of(r);
  }
  WF_DEVICE int head_of(int r) const { return Body::packed ? body.group.remainder(row_of(r)) : 0; }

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

  // ---- Products

  /// Returns what the producer says of the tile.
  WF_DEVICE int wait_for_keys() {
    shared.key_ring.wait_until_full(next_keys);
    return from_first_lane(lane_index() == 0 ? read(shared.tiles + next_keys.slot) : 0);
  }

  WF_DEVICE void start_scores() {
    const unsigned q =
        shared_address(shared.queries[next_queries.slot]) + warp / 4 * 64 * panel_row_bytes;
    const unsigned k = shared_address(shared.keys[next_keys.slot]);
    // Any register that a product touches must be settled before the first of them starts.
    pin(scores);
    pin(sums);
    WF_UNROLL for (auto& pairs : weights) pin(pairs);
    begin_products();
    WF_UNROLL for (int step = 0; step < Body::head_steps; ++step) {
      multiply_tiles<brain_float, false, false>(
          scores, Factor<false>{q}.at(step % 4, step / 4 * Body::tile_rows),
          Factor<false>{k}.at(step % 4, step / 4 * keys), step > 0);
    }
    commit_products();
  }

  WF_DEVICE void start_sums(bool keep) {
    shared.value_ring.wait_until_full(next_values);
    const Factor<true, keys> v{shared_address(shared.values[next_values.slot])};
    begin_products();
    // An instruction must fit the registers that a thread starts with: 128, if others widen.
    constexpr int columns = Body::value_columns;
    constexpr int width = !Body::widens ? columns : columns % 128 == 0 ? 128 : 64;
    WF_UNROLL for (int step = 0; step < keys / 16; ++step) {
      WF_UNROLL for (int first = 0; first < columns; first += width) {
        multiply_registers<is_same<Weight, bfloat16>>(
            reinterpret_cast<float (&)[width / 2]>(sums[first / 2]), weights[step],
            v.at(step, first), keep || step > 0);
      }
    }
    commit_products();
  }

  WF_DEVICE void end_sums() {
    wait_for_products<0>();
    pin(sums);
    WF_UNROLL for (auto& pairs : weights) pin(pairs);
    shared.value_ring.release(next_values.slot);
    next_values.advance();
  }

  // ---- From scores to weights

  /// Of score `i`, in a tile that starts at `first`.
  static WF_DEVICE int key_of(int first, int i) {
    return first + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
  }

  template <int Count>
  WF_DEVICE Staged<Body, Count> staged(int i) const {
    return {shared.staged[next_staged.slot], row_of(i / 2 % 2), key_of(0, i)};
  }

  /// Replaces each pair of scores with `change(at, staged, pair)`.
  WF_DEVICE void change_pairs(int first, auto change) {
    WF_UNROLL for (int i = 0; i < keys / 2; i += 2) {
      const int r = i / 2 % 2;
      const Pair changed =
          change(score_at<Body>(batch, heads[r], positions[r], key_of(first, i), all_lanes<2>),
                 staged<2>(i), Pair{scores[i], scores[i + 1]});
      scores[i] = changed[0];
      scores[i + 1] = changed[1];
    }
  }

  /// Of score `i`. Keys past the end pretend to be the last, so that the user's loads need no
  /// branch.
  WF_DEVICE At clamped(int first, int i) const {
    const int key = minimum(key_of(first, i), maximum(length - 1, 0));
    return score_at<Body>(batch, heads[i / 2 % 2], positions[i / 2 % 2], key);
  }

  /// Bit i says that score i is visible.
  struct Visible {
    unsigned words[(keys / 2 + 31) / 32] = {};
  };

  /// The mask needs no scores, so it runs while the tensor cores make them.
  WF_DEVICE Visible find_visible(int first) const {
    Visible visible;
    WF_UNROLL for (int i = 0; i < keys / 2; ++i) {
      if (body.visible(clamped(first, i), staged<1>(i))[0]) visible.words[i / 32] |= 1U << i % 32;
    }
    // Scores come in fours, of two rows by two keys, and each four is eight keys after the last.
    const int room = length - key_of(first, 0);
    WF_UNROLL for (int word = 0; word < (keys / 2 + 31) / 32; ++word) {
      const auto before = [&](int end) {
        const int bits = 4 * ((end - 64 * word + 7) >> 3);
        return bits >= 32 ? ~0U : (1U << maximum(bits, 0)) - 1;
      };
      visible.words[word] &= (before(room) & 0x55555555U) | (before(room - 1) & 0xaaaaaaaaU);
    }
    return visible;
  }

  /// `Later` groups of products were started after the scores.
  template <int Later>
  WF_DEVICE void end_scores(int tile, float (&rescale)[2]) {
    if (is_staged<Body>(tile)) shared.staged_ring.wait_until_full(next_staged);
    const Visible visible = (tile & partly_hidden) != 0 ? find_visible(tile / 4) : Visible{};
    wait_for_products<Later>();
    pin(scores);
    shared.key_ring.release(next_keys.slot);
    next_keys.advance();
    if ((tile & ends_item) != 0) {
      shared.query_ring.release_by_thread(next_queries.slot);
      next_queries.advance();
    }
    if ((tile & partly_hidden) != 0) {
      WF_UNROLL for (int i = 0; i < keys / 2; ++i) {
        const Pair one{scores[i]};
        const float score = body.partial_score(clamped(tile / 4, i), staged<1>(i), &one)[0];
        scores[i] = has_lane(visible.words[i / 32], i % 32) ? score : extreme<float, false>();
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

  WF_DEVICE void keep_weights() {
    WF_UNROLL for (int i = 0; i < keys / 2; i += 2) {
      weights[i / 8][i / 2 % 4] = Format<Weight>::encode_pair(scores[i], scores[i + 1]);
    }
  }

  // ---- Results

  WF_DEVICE void write_results(const Item& of, const Softmax& finished) const {
    const int quad = lane_index() % 4;
    WF_UNROLL for (int r = 0; r < 2; ++r) {
      const bool exists = token_of(r) < of.tokens;
      const float total = finished.total(r);
      const bool blind = total == 0 || (Body::paged && of.position + token_of(r) < 0);
      const At at = score_at<Body>(of.batch, of.head + head_of(r), 0, 0);
      const float factor = fast_reciprocal(total) * body.value_scale(at)[0];
      const auto result = [&](int column_group, int e) {
        return blind ? 0 : sums[4 * column_group + 2 * r + e] * factor;
      };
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
      write_row<Body::value_columns>(body.out + place(body.out_strides),
                                     exists ? body.value_size : 0, result);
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
    float rescale[2];
    int tile = wait_for_keys();
    start_scores();
    end_scores<0>(tile, rescale);
    keep_weights();

    bool keep = false;  // whether `sums` belongs to the item of `weights`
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
      start_sums(keep);
      pass_turn();
      end_scores<1>(tile, rescale);
      end_sums();
      keep_weights();

      keep = !ended;
      if (ended) {
        write_results(item(items_begun - 2), finished);
      } else if (vote(rescale[0] != 1 || rescale[1] != 1) != 0) {
        WF_UNROLL for (int i = 0; i < Body::value_columns / 2; ++i) sums[i] *= rescale[i / 2 % 2];
      }
    }
    start_sums(keep);
    end_sums();
    write_results(item(items_begun - 2), finished);
  }
};

template <class Body>
WF_DEVICE void consume(const Body& body, AttentionShared<Body>& shared, unsigned warp) {
  float scores[Body::tile_keys / 2];
  unsigned weights[Body::tile_keys / 16][4];
  float sums[Body::value_columns / 2];
  Consumer<Body>{body, shared, warp, scores, weights, sums}.run();
}

template <class Body>
WF_DEVICE void run_attention(const Body& body) {
  constexpr int warpgroups = Consumer<Body>::warpgroups;
  auto& shared = *reinterpret_cast<AttentionShared<Body>*>(shared_memory());
  if (thread_index() == 0) {
    shared.query_ring.initialize(128 * warpgroups);
    shared.key_ring.initialize(4 * warpgroups);
    shared.value_ring.initialize(4 * warpgroups);
    shared.staged_ring.initialize(128 * warpgroups, 2 * warp_size);
    publish_barriers();
  }
  sync_block();

  const unsigned warp = warp_index();
  if (warp < 4) {
    if constexpr (warpgroups > 1) give_up_registers<warpgroups == 2 ? 24 : 32>();
    using Fetcher = Producer<Body, AttentionShared<Body>>;
    if (warp < Fetcher::warps) Fetcher{body, shared, shared, warp}.run();
  } else {
    if constexpr (warpgroups > 1) take_registers<warpgroups == 2 ? 240 : 160>();
    consume(body, shared, warp - 4);
  }
}

/// The same for FP8 keys and values, with 64 queries: the last two warpgroups widen.
template <class Body>
WF_DEVICE void run_widening_attention(const Body& body) {
  static_assert(Body::tile_rows == 64 && !Body::stages);
  auto& narrow = *reinterpret_cast<NarrowShared<Body>*>(shared_memory());
  auto& shared = narrow.wide;
  if (thread_index() == 0) {
    shared.query_ring.initialize(128);
    shared.key_ring.initialize(4, 4);
    shared.value_ring.initialize(4, 4);
    narrow.key_ring.initialize(4);
    narrow.value_ring.initialize(4);
    publish_barriers();
  }
  sync_block();

  const unsigned warp = warp_index();
  if (warp < 4) {
    give_up_registers<48>();
    using Fetcher = Producer<Body, NarrowShared<Body>>;
    if (warp < Fetcher::warps) Fetcher{body, shared, narrow, warp}.run();
  } else if (warp < 8) {
    take_registers<256>();
    consume(body, shared, warp - 4);
  } else if (warp < 12) {
    give_up_registers<104>();
    Widener<Body, typename Body::Element, typename Body::StoredKey, Body::head_steps>{}.run(
        narrow.key_ring, narrow.keys, narrow.tiles, shared.key_ring, shared.keys, shared.tiles);
  } else {
    give_up_registers<104>();
    constexpr int chunks = Body::value_columns / 16;
    Widener<Body, typename Body::Weight, typename Body::StoredValue, chunks>{}.run(
        narrow.value_ring, narrow.values, narrow.value_tiles, shared.value_ring, shared.values);
  }
}

}  // namespace wf
