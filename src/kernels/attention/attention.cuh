// Attention's schedule on Hopper, after FlashAttention-3 (Shah and others, 2024). Blocks are
// persistent and warp-specialised: producer warps find and load the tiles that matter
// (attention_producer.cuh), and each consumer warpgroup takes 64 queries of them.
//
// Step i starts two matmuls: scores = q keys[i], and output += weights[i - 1] values[i - 1]. The
// softmax of the first runs during the second, and during those of the other consumers, which take
// turns at the tensor cores (ping-pong). Steps run on from one item into the next with no gap.
#pragma once

#include "attention_producer.cuh"
#include "follower.cuh"
#include "query_rows.cuh"
#include "widener.cuh"

namespace wf {

/// A consumer's tiles. Were they its own members, the compiler would put them in local memory.
template <class Body>
struct ConsumerTiles {
  /// The queries' first columns, which the tensor cores then need not read for each tile.
  using Held =
      RegisterOperand<typename Body::Element, 16 * (Body::held_steps > 0 ? Body::held_steps : 1)>;
  using Output = Accumulator<Body::value_columns>;

  Held& held;
  Accumulator<Body::tile_keys>& scores;
  WeightsOf<Body>& weights;  // the last tile's terms
  Output& output;
  Output& sums;  // where the tensor cores add. They truncate, so in float32 it is not `output`
};

/// It sums the values' columns from `FirstColumn` on.
template <class Body, int FirstColumn = 0>
struct Consumer : QueryRows<Body>, ConsumerTiles<Body> {
  using Shared = AttentionShared<Body>;
  using Tiles = ConsumerTiles<Body>;
  using Mma = MmaOf<Body>;
  using QueryRows<Body>::body, QueryRows<Body>::warp;
  using Tiles::held, Tiles::scores, Tiles::weights, Tiles::output, Tiles::sums;
  static constexpr int warpgroups = Body::tile_rows / 64;
  static constexpr int keys = Body::tile_keys, pieces = Body::pieces;
  static constexpr bool holds_all = Body::held_steps == Body::head_steps;
  static constexpr bool may_guess =
      WeightingOf<Body>::may_guess && !Body::stages_full_tiles && !Body::widens;

  Shared& shared;
  Cursor<Body::query_depth> next_queries;
  Cursor<Body::depth> next_keys;
  Cursor<Body::depth> next_values;
  Cursor<Body::staged_depth> next_staged;
  Cursor<1> next_handover;
  unsigned items_begun = 0;
  WeightingOf<Body> softmax;  // of the current item
  int guessed_wrong = 0;      // in that item

  WF_DEVICE Item item(unsigned number) const {
    return read(shared.items + number % Shared::remembered_items);
  }
  WF_DEVICE bool met_bad_page(unsigned number) const {
    return Body::paged && read(shared.bad_pages + number % Shared::remembered_items) != 0;
  }
  WF_DEVICE void release_queries() {
    shared.query_ring.release_by_thread(next_queries.slot);
    next_queries.advance();
  }
  /// Returns false when there are no more.
  WF_DEVICE bool begin_item() {
    shared.query_ring.wait_until_full(next_queries);
    const Item next = item(items_begun++);
    this->begin(next);
    softmax = {}, guessed_wrong = 0;
    const auto rows = shared.queries[next_queries.slot].address().after_rows(16 * warp);
    WF_UNROLL for (int step = 0; step < Body::held_steps; ++step) {
      MmaSync::load<true>(held.values[step], SharedOperand<QueriesOf<Body>>::of(rows), 0, step);
    }
    if constexpr (holds_all) fence_async_proxy(), release_queries();
    return from_first_lane(next.tokens) > 0;
  }

  // ---- Matmuls

  /// Returns what the producer says of the tile.
  WF_DEVICE int wait_for_keys() {
    shared.key_ring.wait_until_full(next_keys);
    return from_first_lane(lane_index() == 0 ? read(shared.tiles + next_keys.slot) : 0);
  }

  WF_DEVICE void release_keys() {
    if constexpr (!Body::latent) shared.key_ring.release(next_keys.slot);
    next_keys.advance();
  }

  template <class Instruction>
  WF_DEVICE void multiply_keys() {
    auto q = shared.queries[next_queries.slot].address();
    // Or the compiler would keep a descriptor for each of the many steps, and spill.
    if constexpr (QueriesOf<Body>::panels > 4) q.value = from_first_lane(q.value);
    const auto k = shared.keys[next_keys.slot].address();
    using FirstColumns = SharedTile<typename Body::Element, keys, Tiles::Held::k>;
    WF_UNROLL for (int step = 0; step < Body::held_steps; ++step) {
      Instruction::multiply_step(scores, held, SharedOperand<FirstColumns>::of({k.value}), step,
                                 false);
    }
    each_pair_of_pieces<pieces>([&](int i, int j, bool follows) {
      wf::Mma<Instruction>::multiply_rows(scores, q.template piece<pieces>(i), warp,
                                          k.template piece<pieces>(j), follows, Body::held_steps);
    });
  }

  WF_DEVICE void start_scores() {
    if constexpr (Body::held_steps > 0) fence_registers(held);
    Mma::fence(scores, sums, weights);  // those of both matmuls, before the first starts
    multiply_keys<Wgmma>();
    Mma::commit();
  }

  WF_DEVICE auto& value_ring() const { return Body::latent ? shared.key_ring : shared.value_ring; }
  WF_DEVICE auto values() const {
    if constexpr (Body::latent) {
      return shared.keys[next_values.slot].address();
    } else {
      return shared.values[next_values.slot].address();
    }
  }

  WF_DEVICE void start_output(bool accumulate) {
    value_ring().wait_until_full(next_values);
    Mma::fence();
    // An instruction must fit the registers that a thread starts with: 128, if others widen.
    constexpr int columns = Body::value_columns;
    constexpr int width = !Body::widens ? columns : columns % 128 == 0 ? 128 : 64;
    each_pair_of_pieces<pieces>([&](int i, int j, bool follows) {
      const auto v = transposed(values().template piece<pieces>(j));
      WF_UNROLL for (int step = 0; step < keys / 16; ++step) {
        WF_UNROLL for (int first = 0; first < columns; first += width) {
          Mma::multiply_step(sums.template slice<width>(first), weights[i],
                             v.template slice<width>(FirstColumn + first), step,
                             pieces > 1 ? follows : accumulate);
        }
      }
    });
    Mma::commit();
  }

  WF_DEVICE void end_output(bool accumulate) {
    Mma::wait(sums, weights);
    value_ring().release(next_values.slot);
    next_values.advance();
    if constexpr (pieces > 1) {
      if (!accumulate) output = {};
      output += sums;
    }
  }

  // ---- From scores to weights

  /// Finding a tile's peak takes a third of the softmax's instructions, and it rarely moves. So a
  /// plain tile goes without, and its terms' sum tells whether that was right. If not, the warp
  /// makes its scores again, by itself, and guesses no more in this item. An item's last tile is
  /// not plain, since the first key often stands out.
  WF_DEVICE bool guess_terms(int tile) {
    const bool is_plain = (tile & (partly_hidden | ends_item)) == 0;
    if (vote(!is_plain | guessed_wrong | !softmax.has_peak(body.scale)) != 0) return false;
    this->apply_rules(scores, tile & ~partly_hidden, {}, nullptr);
    if (softmax.template add<true>(scores, body.scale, softmax.keep_peak(body.scale))) return true;
    multiply_keys<MmaSync>();
    fence_async_proxy(), sync_warp();
    guessed_wrong = 1;
    return false;
  }

  WF_DEVICE Shift find_terms(int tile, const CellMask<keys>& visible, const char* staged) {
    release_keys();
    if (!holds_all && (tile & ends_item) != 0) release_queries();
    this->apply_rules(scores, tile, visible, staged);
    if (is_staged<Body>(tile)) {
      shared.staged_ring.release_by_thread(next_staged.slot);
      next_staged.advance();
    }
    const auto shift = softmax.move_peak(scores, body.scale);
    if (Body::normalizes && vote(shift.is_huge()) != 0) shift.subtract_huge(scores);
    softmax.add(scores, body.scale, shift);
    return shift;
  }

  /// `Later` matmuls were started after the scores.
  template <int Later>
  WF_DEVICE Shift end_scores(int tile) {
    if (is_staged<Body>(tile)) shared.staged_ring.wait_until_full(next_staged);
    const char* staged = shared.staged[next_staged.slot];
    // The mask needs no scores, so it runs while the tensor cores make them.
    const auto visible =
        (tile & partly_hidden) != 0 ? this->find_visible(tile / 4, staged) : CellMask<keys>{};
    Mma::template wait<Later>(scores);
    bool guessed = false;
    if constexpr (may_guess && Later > 0) guessed = guess_terms(tile);
    if (guessed) release_keys();
    const Shift shift = guessed ? Shift{{1, 1}} : find_terms(tile, visible, staged);
    this->apply_factors(scores, tile);
    return shift;
  }

  WF_DEVICE void hand_over(int tile, const Shift& shift) {
    if constexpr (Body::has_follower) {
      shared.handover_ring.wait_until_free(next_handover);
      shared.handover.put({weights[0], {shift.rescale[0], shift.rescale[1]}, softmax, tile});
      arrive(shared.handover_ring.full);
      next_handover.advance();
    }
  }

  WF_DEVICE void keep_weights(int tile, const Shift& shift) {
    this->split(scores, [&](int piece) -> auto& { return weights[piece]; });
    hand_over(tile, shift);
  }

  // ---- Results

  WF_DEVICE void write_results(unsigned number, const WeightingOf<Body>& finished) const {
    const Item of = item(number);
    this->store(output, of, finished, met_bad_page(number));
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
    keep_weights(tile, end_scores<0>(tile));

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
      end_output(accumulate);
      keep_weights(tile, shift);

      accumulate = !ended;
      if (ended) {
        write_results(items_begun - 2, finished);
      } else if (Body::normalizes && vote(shift.rescales()) != 0) {
        output.scale_rows(shift.rescale);
      }
    }
    start_output(accumulate);
    end_output(accumulate);
    write_results(items_begun - 2, finished);
  }
};

/// Calls `use` with a consumer that has registers for its tiles.
template <int FirstColumn, class Body>
WF_DEVICE void as_consumer(const Body& body, AttentionShared<Body>& shared, unsigned warp,
                           auto use) {
  typename ConsumerTiles<Body>::Held held;
  Accumulator<Body::tile_keys> scores;
  WeightsOf<Body> weights;
  Accumulator<Body::value_columns> output, sums;
  use(Consumer<Body, FirstColumn>{
      {body, warp}, {held, scores, weights, output, Body::pieces > 1 ? sums : output}, shared});
}

template <class Body>
WF_DEVICE void consume(const Body& body, AttentionShared<Body>& shared, unsigned warp) {
  as_consumer<0>(body, shared, warp, [](auto&& consumer) {
    consumer.run();
    consumer.hand_over(no_more_tiles, {});
  });
}

template <AttentionBody Body>
WF_DEVICE void run_attention(const Body& body) {
  constexpr int warpgroups = Consumer<Body>::warpgroups;
  // The warpgroups share 512 registers a thread. A single consumer has enough without trading.
  constexpr bool trades = warpgroups > 1 || Body::has_follower;
  constexpr int for_producer = Body::has_follower ? 56
                               : Body::pieces > 1 ? 40
                               : warpgroups == 2  ? 24
                                                  : 32;
  constexpr int for_consumer = Body::has_follower ? 256 : (512 - for_producer) / warpgroups / 8 * 8;
  static_assert(!Body::has_follower || warpgroups == 1);
  auto& shared = *reinterpret_cast<AttentionShared<Body>*>(shared_memory());
  static_assert(sizeof(shared) <= Body::shared_bytes);
  set_up_barriers([&] { shared.initialize(); });
  if (const unsigned warp = warp_index(); warp < 4) {
    if constexpr (trades) give_up_registers<for_producer>();
    using Fetcher = Producer<Body, AttentionShared<Body>>;
    if (warp < Fetcher::warps) Fetcher{{body}, shared, shared, warp}.run();
  } else if (!Body::has_follower || warp < 8) {
    if constexpr (trades) take_registers<for_consumer>();
    consume(body, shared, warp - 4);
  } else if constexpr (Body::has_follower) {
    constexpr int half = Body::value_columns;
    take_registers<192>();
    as_consumer<half>(body, shared, warp - 8, [](auto&& follower) { follow<half>(follower); });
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
