// A recurrence whose steps read much that is the same for a whole row of packs, as the B and C of
// a selective scan are. Each thread finds those *common* values for one step of a tile, and shared
// memory broadcasts them. They then take no registers ahead of their step, and are converted once.
//
// A warp that has a scheduler to itself cannot keep the exponential unit busy. So with few packs a
// block has two *legs*, which take batches in turn, as in a relay. While one has the states, the
// other computes the exponentials of its next batch.
#pragma once

#include "steps.cuh"

namespace wf {

/// `enter` puts the common values of its step in the `Row`, and `each_common(row, visit)` visits
/// them. They have 32 bits each. The two `prefetch` functions send a step's loads to L2.
/// `each_early(at, loaded, row, visit)` visits what a leg computes before it has the states.
template <class Body>
concept BroadcastBody = RecurrenceBody<Body> && requires(const Body& body, typename Body::At at) {
  needs(body.common_vectors, body.row_packs, body.row_blocks, body.lead, body.legs);
  body.prefetch_common(at), body.prefetch_own(at);
};

template <BroadcastBody Body>
WF_DEVICE void run_broadcast(const Body& body) {
  using Index = typename Body::Index;
  using Vector = Pack<int, 4>;
  using Whole = typename Steps<Body>::Whole;
  constexpr int depth = Body::depth, legs = Body::legs, tile = Body::threads / legs;
  constexpr int vectors = Body::common_vectors;
  const int leg = legs > 1 ? warp_index() / (tile / warp_size) : 0, own = thread_index() % tile;
  const Index in_row = body.row_blocks.remainder(block_index()) * Index{tile} + own;
  const Steps<Body> steps(body, body.row_blocks.quotient(block_index()) * body.row_packs +
                                    minimum(in_row, body.row_packs - 1));
  const bool exists = legs > 1 || in_row < body.row_packs;  // a relay's blocks are full
  /// Of the leg's step of this number.
  const auto turn_of = [&](Index number) {
    return number + (number & -depth) * (legs - 1) + leg * depth;
  };
  const auto at_step = [&](Index number) {
    return steps.in_turn(minimum(turn_of(number), body.count - 1), 0, false);
  };
  Vector* const baton = reinterpret_cast<Vector*>(shared_memory()) + legs * vectors * tile;
  Vector* const staged = baton - (leg + 1) * vectors * tile;

  const auto sync_leg = [&] { legs > 1 ? sync_named(1 + legs + leg, tile) : sync_block(); };
  const auto stage = [&](Index start) {
    auto found = body.enter(at_step(start + own));
    body.prefetch_common(at_step(start + tile + own));
    Vector words[vectors] = {};
    body.each_common(found, [&, i = 0](auto value) mutable {
      words[i / 4].words[i % 4] = bit_cast<unsigned>(value), ++i;
    });
    sync_leg();
    WF_UNROLL for (int i = 0; i < vectors; ++i) write(staged + i * tile + own, words[i]);
    sync_leg();
  };

  auto row = body.enter(steps.at);
  const auto receive = [&](int zero) {
    if (legs == 1) return;
    sync_named(1 + leg + zero, 2 * tile);
    steps.with_baton(row, reinterpret_cast<char*>(baton), tile, own,
                     [](auto& state, auto* place) { state = read(place); });
  };
  const auto hand_on = [&] {
    if (legs == 1) return;
    steps.with_baton(row, reinterpret_cast<char*>(baton), tile, own,
                     [](auto& state, auto* place) { write(place, state); });
    arrive_named(1 + (leg + 1) % legs, 2 * tile);
  };
  // The steps then reuse these values. It gives a zero that depends on them all, for the barrier's
  // number: the assembler would otherwise move them past the barrier.
  const auto compute_early = [&](Index first, const auto& batch) {
    int zero =
        static_cast<int>(opaque(static_cast<unsigned>(body.count >> (8 * sizeof(Index) - 1))));
    steps.take(first, batch, row, Whole{}, [&](const auto& at, const auto& loaded, auto&...) {
      body.each_early(at, loaded, row, [&](float value) { zero &= bit_cast<int>(value); });
    });
    return zero;
  };
  const auto take = [&](Index number, const auto& batch, auto length) {
    const Vector* place = staged + (number & (tile - 1));
    const auto step = [&](const auto& at, const auto& loaded, auto now, auto& next) {
      Vector words[vectors];
      WF_UNROLL for (int i = 0; i < vectors; ++i) words[i] = read(place + i * tile);
      ++place;
      body.each_common(now, [&, i = 0]<class T>(T& value) mutable {
        value = bit_cast<T>(words[i / 4].words[i % 4]), ++i;
      });
      body.apply(Pass<0>{}, at, loaded, now, next);
    };
    row = steps.take(turn_of(number), batch, row, length, step);
  };

  // The loop has a batch for each leg, at least.
  const Index batches = body.count / depth, end = batches * depth;
  const Index own_end = (batches + legs - 1 - leg) / legs * depth;
  auto batch = steps.load(turn_of(0), row);
  if (leg == legs - 1) hand_on();
  WF_NO_UNROLL for (Index start = 0; turn_of(start) < body.count; start += tile) {
    stage(start);
    if (!exists) continue;
    WF_NO_UNROLL for (Index number = start; number < minimum(start + tile, own_end);
                      number += depth) {
      // A short batch keeps the code in the cache, but hides only a trip to L2.
      const auto ahead = steps.load(minimum(turn_of(number) + legs * depth, end - depth), row);
      body.prefetch_own(at_step(number + Body::lead + own % depth));
      receive(compute_early(turn_of(number), batch));
      take(number, batch, Whole{});
      hand_on();
      batch = ahead;
    }
  }
  const bool is_last = batches % legs == leg;
  if (is_last) receive(0);
  if (legs > 1) sync_block();  // no warp ends while its last arrival is pending
  if (!exists || !is_last) return;
  if (const int rest = steps.length(end); rest > 0) take(own_end, steps.load(end, row, rest), rest);
  body.leave(steps.at, row);
}

}  // namespace wf
