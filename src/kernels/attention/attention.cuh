// Attention's schedule on Hopper, after FlashAttention-3 (Shah and others, 2024). Blocks are
// persistent and warp-specialised: producer warps find and load the tiles that matter
// (attention_producer.cuh), and each consumer warpgroup takes 64 queries of them.
//
// Step i starts two matmuls: scores = q keys[i], and output += weights[i - 1] values[i - 1]. The
// softmax of the first runs during the second, and during those of the other consumers, which take
// turns at the tensor cores (ping-pong). Steps run on from one item into the next with no gap.
#pragma once

#include "attention_producer.cuh"
#include "query_rows.cuh"
#include "widener.cuh"

namespace wf {

template <class Body>
struct Consumer : QueryRows<Body> {
  using Shared = AttentionShared<Body>;
  using Mma = MmaOf<Body>;
  using QueryRows<Body>::body, QueryRows<Body>::warp;
  static constexpr int warpgroups = Body::tile_rows / 64;
  static constexpr int keys = Body::tile_keys;

  Shared& shared;
  // Were these members, the compiler would put the whole struct in local memory.
  Accumulator<keys>& scores;
  RegisterOperand<typename Body::Weight, keys>& weights;  // the last tile's terms
  Accumulator<Body::value_columns>& output;

  Cursor<Body::query_depth> next_queries;
  Cursor<Body::depth> next_keys;
  Cursor<Body::depth> next_values;
  Cursor<Body::staged_depth> next_staged;
  unsigned items_begun = 0;
  WeightingOf<Body> softmax;  // of the current item

  WF_DEVICE Item item(unsigned number) const {
    return read(shared.items + number % Shared::remembered_items);
  }
  /// Returns false when there are no more.
  WF_DEVICE bool begin_item() {
    shared.query_ring.wait_until_full(next_queries);
    const Item next = item(items_begun++);
    this->begin(next);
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
    const auto q = shared.queries[next_queries.slot].address();
    const auto k = shared.keys[next_keys.slot].address();
    Mma::fence(scores, output, weights);  // those of both matmuls, before the first starts
    Mma::multiply_rows(scores, q, warp, k);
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

  /// `Later` matmuls were started after the scores.
  template <int Later>
  WF_DEVICE Softmax::Shift end_scores(int tile) {
    if (is_staged<Body>(tile)) shared.staged_ring.wait_until_full(next_staged);
    const char* staged = shared.staged[next_staged.slot];
    // The mask needs no scores, so it runs while the tensor cores make them.
    const auto visible =
        (tile & partly_hidden) != 0 ? this->find_visible(tile / 4, staged) : CellMask<keys>{};
    Mma::template wait<Later>(scores);
    shared.key_ring.release(next_keys.slot);
    next_keys.advance();
    if ((tile & ends_item) != 0) {
      shared.query_ring.release_by_thread(next_queries.slot);
      next_queries.advance();
    }
    this->apply_rules(scores, tile, visible, staged);
    if (is_staged<Body>(tile)) {
      shared.staged_ring.release_by_thread(next_staged.slot);
      next_staged.advance();
    }
    const auto shift = softmax.move_peak(scores, body.scale);
    if (Body::normalizes && vote(shift.is_huge()) != 0) shift.subtract_huge(scores);
    this->weigh(scores, tile, softmax, shift);
    return shift;
  }

  // ---- Results

  WF_DEVICE void write_results(unsigned number, const WeightingOf<Body>& finished) const {
    const Item of = item(number);
    const bool bad = Body::paged && read(shared.bad_pages + number % Shared::remembered_items) != 0;
    this->store(output, of, finished, bad);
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
    int tile = wait_for_keys();
    start_scores();
    end_scores<0>(tile);
    weights.convert(scores);

    bool accumulate = false;  // whether `output` belongs to the item of `weights`
    WeightingOf<Body> finished;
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
      const auto shift = end_scores<1>(tile);
      end_output();
      weights.convert(scores);

      accumulate = !ended;
      if (ended) {
        write_results(items_begun - 2, finished);
      } else if (Body::normalizes && vote(shift.rescales()) != 0) {
        output.scale_rows(shift.rescale);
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
  Consumer<Body>{{body, warp}, shared, scores, weights, output}.run();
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
    if (warp < Fetcher::warps) Fetcher{{body}, shared, shared, warp}.run();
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
    if (warp < Fetcher::warps) Fetcher{{body}, shared, narrow, warp}.run();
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
