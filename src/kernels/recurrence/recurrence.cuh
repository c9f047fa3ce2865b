// The recurrence skeleton: a few blocks of a loop's state stay in registers through every step.
#pragma once

#include "steps.cuh"

namespace wf {

/// Each thread takes all the steps of its own pack. A batch's loads are in flight during the
/// arithmetic of the one before it, since a step is far shorter than a trip to memory.
template <class Body>
WF_DEVICE void run_recurrence(const Body& body) {
  using Index = typename Body::Index;
  constexpr int depth = Body::depth;
  const Steps<Body> steps(body, static_cast<Index>(block_index()) * Body::threads + thread_index());
  if (!steps.exists) return;
  auto row = body.enter(steps.at);
  const Index end = body.count / depth * depth;
  if (end > 0) {
    auto batch = steps.load(0, row);
    WF_NO_UNROLL for (Index first = 0; first < end; first += depth) {
      const auto ahead = steps.load(minimum(first + depth, end - depth), row);
      row = steps.apply(first, batch, row);
      batch = ahead;
    }
  }
  steps.finish(end, row);
}

/// For too few packs to fill the GPU. A block's warps share 32 packs, and take batches in turn,
/// as in a relay race. A warp that has the states finds the next ones and hands them on at once.
/// The rest of its arithmetic, its stores and its next loads then overlap the others' turns.
template <class Body>
WF_DEVICE void run_relay(const Body& body) {
  using Index = typename Body::Index;
  constexpr int depth = Body::depth, legs = Body::threads / warp_size;
  const int leg = warp_index();
  const Steps<Body> steps(body, static_cast<Index>(block_index()) * warp_size + lane_index());
  auto row = body.enter(steps.at);

  const auto with_baton = [&](auto& row, auto move) {
    steps.with_baton(row, shared_memory(), warp_size, lane_index(), move);
  };
  // A barrier's number must be a constant, or the block would reserve all sixteen.
  const auto for_own_leg = [&](auto use) {
    WF_UNROLL for (int number = 0; number < legs; ++number) {
      if (number == leg) use(number);
    }
  };
  const auto receive = [&](Index first) {
    if (first == 0) return;
    for_own_leg([](int number) { sync_named(1 + number, 2 * warp_size); });
    with_baton(row, [](auto& state, auto* place) { state = read(place); });
  };

  Index first = leg * depth;
  WF_NO_UNROLL for (; first + depth <= body.count; first += legs * depth) {
    const auto batch = steps.load(first, row);
    receive(first);
    auto after = steps.advance(first, batch, row);
    with_baton(after, [](auto& state, auto* place) { write(place, state); });
    for_own_leg([](int number) { arrive_named(1 + (number + 1) % legs, 2 * warp_size); });
    if (steps.exists) steps.apply(first, batch, row);
  }
  if (first <= body.count) receive(first);
  sync_block();  // no warp ends while its last arrival is pending
  if (first <= body.count) steps.finish(first, row);
}

}  // namespace wf
