// An mbarrier pipeline: a ring of buffers in shared memory, between a producer and its consumers.
#pragma once

#include "hardware.cuh"

namespace wf {

/// A place in the endless sequence of a ring's uses. Each side keeps its own.
template <int Depth>
struct Cursor {
  int slot = 0;
  int lap = 0;  // only its parity

  WF_DEVICE void advance() {
    if (++slot == Depth) *this = {0, lap ^ 1};
  }
  WF_DEVICE void skip(unsigned count) {
    count += slot;
    *this = {static_cast<int>(count % Depth), static_cast<int>(lap ^ (count / Depth & 1))};
  }
};

template <int Depth>
struct Ring {
  Barrier full[Depth];
  Barrier empty[Depth];

  /// A buffer is free after so many releases.
  WF_DEVICE void initialize(int releases, int writers = 1) {
    WF_NO_UNROLL for (int slot = 0; slot < Depth; ++slot) {
      wf::initialize(full + slot, writers);
      wf::initialize(empty + slot, releases);
    }
  }

  /// A new barrier counts as having ended an odd phase, so the first lap does not wait.
  WF_DEVICE void wait_until_free(Cursor<Depth> at) { wait_for_phase(empty + at.slot, at.lap ^ 1); }
  /// The same where another block of the cluster may release it too. Returns the barrier on which
  /// loads of so many bytes must land.
  WF_DEVICE Barrier* begin_filling(Cursor<Depth> at, int bytes) {
    wait_for_phase_in_cluster(empty + at.slot, at.lap ^ 1);
    arrive_expecting(full + at.slot, bytes);
    return full + at.slot;
  }

  WF_DEVICE void wait_until_full(Cursor<Depth> at) { wait_for_phase(full + at.slot, at.lap); }
  /// Each thread calls this when it has finished reading.
  WF_DEVICE void release_by_thread(int slot) { arrive(empty + slot); }
  /// The same once for a warp, where only its wgmmas and its first lane have read.
  WF_DEVICE void release(int slot) {
    if (lane_index() == 0) arrive(empty + slot);
  }
  /// The same in a cluster of one or two `blocks`, either of which may refill it.
  WF_DEVICE void release(int slot, int blocks) {
    if (lane_index() < blocks) arrive_in_block(empty + slot, lane_index());
  }
};

/// One thread initializes the block's barriers, and all wait for that.
WF_DEVICE void set_up_barriers(auto initialize_all) {
  if (thread_index() == 0) initialize_all(), publish_barriers();
  sync_block();
}

}  // namespace wf
