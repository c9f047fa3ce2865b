// The recurrence skeleton: a thread holds a few blocks of a loop's state in registers, and takes
// every step. Threads share nothing, so there is no barrier.
#pragma once

#include "space.cuh"

namespace wf {

template <class Body>
concept RecurrenceBody =
    PackedBody<Body> && requires(const Body& body, typename Body::At at, typename Body::Row row) {
      needs(body.packs, body.count, body.reverse), row = body.enter(at), body.leave(at, row);
      body.apply(Pass<0>{}, at, body.load(Pass<0>{}, at, row), row, row);
    };

/// Steps go in batches of `Depth`. A batch's loads are in flight during the arithmetic of the one
/// before it, since a step is far shorter than a trip to memory.
template <int Threads, int Depth, RecurrenceBody Body>
WF_DEVICE void run_recurrence(const Body& body) {
  using Index = typename Body::Index;
  constexpr int time = Body::rank - 1;
  const Index number = static_cast<Index>(block_index()) * Threads + thread_index();
  if (number >= body.packs) return;
  typename Body::At at;
  unravel<0, time>(body, number, at);
  find_elements(body, at);
  typename Body::Row row = body.enter(at);

  const Index last = body.count - 1;
  const auto in_turn = [&](Index turn) {
    typename Body::At now = at;
    now.coordinates[time] = Body::reverse ? last - turn : turn;
    return now;
  };
  struct Batch {
    typename Body::Loaded0 steps[Depth];
  };
  // Past the end it loads the last step again, which takes no branch.
  const auto load = [&](Index first) {
    Batch batch;
    WF_UNROLL for (int i = 0; i < Depth; ++i) {
      batch.steps[i] = body.load(Pass<0>{}, in_turn(first + i < last ? first + i : last), row);
    }
    return batch;
  };
  const auto step = [&](Index turn, const typename Body::Loaded0& loaded) {
    typename Body::Row next = row;
    body.apply(Pass<0>{}, in_turn(turn), loaded, row, next);
    row = next;
  };

  Batch batch = load(0);
  Index first = 0;
  WF_NO_UNROLL for (; first + Depth <= body.count; first += Depth) {
    const Batch ahead = load(first + Depth);
    WF_UNROLL for (int i = 0; i < Depth; ++i) step(first + i, batch.steps[i]);
    batch = ahead;
  }
  WF_UNROLL for (int i = 0; i < Depth - 1; ++i) {
    if (first + i <= last) step(first + i, batch.steps[i]);
  }
  body.leave(at, row);
}

}  // namespace wf
