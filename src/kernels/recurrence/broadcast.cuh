// A recurrence whose steps read much that is the same for a whole row of packs, as the B and C of
// a selective scan are. Each thread finds those *common* values for one step of a tile, and shared
// memory broadcasts them. They then take no registers ahead of their step, and are converted once.
#pragma once

#include "steps.cuh"

namespace wf {

/// `enter` puts the common values of its step in the `Row`, and `each_common(row, visit)` visits
/// them. They have 32 bits each. The two `prefetch` functions send a step's loads to L2.
template <class Body>
concept BroadcastBody = RecurrenceBody<Body> && requires(const Body& body, typename Body::At at) {
  needs(body.common_vectors, body.row_packs, body.row_blocks, body.lead);
  body.prefetch_common(at), body.prefetch_own(at);
};

template <BroadcastBody Body>
WF_DEVICE void run_broadcast(const Body& body) {
  using Index = typename Body::Index;
  using Vector = Pack<int, 4>;
  constexpr int depth = Body::depth, tile = Body::threads, vectors = Body::common_vectors;
  const Index in_row = body.row_blocks.remainder(block_index()) * Index{tile} + thread_index();
  const Steps<Body> steps(body, body.row_blocks.quotient(block_index()) * body.row_packs +
                                    minimum(in_row, body.row_packs - 1));
  const bool exists = in_row < body.row_packs;
  const auto at_turn = [&](Index turn) {
    return steps.in_turn(minimum(turn, body.count - 1), 0, false);
  };
  Vector* const staged = reinterpret_cast<Vector*>(shared_memory());

  const auto stage = [&](Index start) {
    auto own = body.enter(at_turn(start + thread_index()));
    body.prefetch_common(at_turn(start + tile + thread_index()));
    Vector words[vectors] = {};
    body.each_common(own, [&, i = 0](auto value) mutable {
      words[i / 4].words[i % 4] = bit_cast<unsigned>(value), ++i;
    });
    sync_block();
    WF_UNROLL for (int i = 0; i < vectors; ++i) write(staged + i * tile + thread_index(), words[i]);
    sync_block();
  };

  auto row = body.enter(steps.at);
  const auto take = [&](Index first, const auto& batch, auto length) {
    const Vector* place = staged + (first & (tile - 1));
    const auto step = [&](const auto& at, const auto& loaded, auto now, auto& next) {
      Vector words[vectors];
      WF_UNROLL for (int i = 0; i < vectors; ++i) words[i] = read(place + i * tile);
      ++place;
      body.each_common(now, [&, i = 0]<class T>(T& value) mutable {
        value = bit_cast<T>(words[i / 4].words[i % 4]), ++i;
      });
      body.apply(Pass<0>{}, at, loaded, now, next);
    };
    row = steps.take(first, batch, row, length, step);
  };

  // The loop is at least a batch long.
  const Index end = body.count / depth * depth;
  auto batch = steps.load(0, row);
  WF_NO_UNROLL for (Index start = 0; start < body.count; start += tile) {
    stage(start);
    if (!exists) continue;
    WF_NO_UNROLL for (Index first = start; first < minimum(start + tile, end); first += depth) {
      // A short batch keeps the code in the cache, but hides only a trip to L2.
      const auto ahead = steps.load(minimum(first + depth, end - depth), row);
      body.prefetch_own(at_turn(first + Body::lead + thread_index() % depth));
      take(first, batch, typename Steps<Body>::Whole{});
      batch = ahead;
    }
  }
  if (!exists) return;
  if (const int rest = steps.length(end); rest > 0) take(end, steps.load(end, row, rest), rest);
  body.leave(steps.at, row);
}

}  // namespace wf
