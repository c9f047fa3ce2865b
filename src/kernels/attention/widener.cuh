// Keys and values in FP8. They land in shared memory as they are, and a warpgroup for each makes
// the 16-bit tiles that the tensor cores read.
//
// Decode waits for memory, so what counts is the bytes in flight. A tile moves to registers as soon
// as it lands, and its buffer is being filled again while it is widened.
#pragma once

#include "attention_shared.cuh"

namespace wf {

/// Where the producer sends such tiles, under the names that `AttentionShared` has for them.
template <class Body>
struct NarrowShared {
  static constexpr int depth = Body::narrow_depth;

  KeysOf<Body, typename Body::StoredKey> keys[depth];
  ValuesOf<Body, typename Body::StoredValue> values[depth];
  AttentionShared<Body> wide;
  Ring<depth> key_ring;
  Ring<depth> value_ring;
  int tiles[depth], value_tiles[depth];
};

/// One arrival for the warp, after which TMA and wgmma may touch what it did.
WF_DEVICE void hand_over(Barrier* barrier) {
  fence_async_proxy();
  sync_warp();
  if (lane_index() == 0) arrive(barrier);
}

/// A warpgroup's whole work. What the producer says of each tile is in `notes`, and goes on to
/// `wide_notes` if it is given.
template <class From, class To, int Rows, int Columns, int NarrowDepth, int Depth>
WF_DEVICE void widen(Ring<NarrowDepth>& narrow_ring, SharedTile<From, Rows, Columns>* narrow_tiles,
                     const int* notes, Ring<Depth>& wide_ring,
                     SharedTile<To, Rows, Columns>* wide_tiles, int* wide_notes = nullptr) {
  give_up_registers<104>();
  constexpr int apart = 16 * 128 / Rows;  // a thread's packs of 16, in columns
  constexpr int count = (Columns + apart - 1) / apart;
  // Neighbouring lanes take one pack of neighbouring rows, which the swizzle puts in other banks.
  const unsigned row = thread_index() % Rows, first = thread_index() % 128 / Rows * 16;
  Cursor<NarrowDepth> from;
  Cursor<Depth> to;
  WF_NO_UNROLL for (;; from.advance(), to.advance()) {
    narrow_ring.wait_until_full(from);
    const int note = read(notes + from.slot);
    if (note == no_more_tiles) return;
    Pack<From, 16> packs[count];
    WF_UNROLL for (int n = 0; n < count; ++n) {
      packs[n] = read(narrow_tiles[from.slot].template at<Pack<From, 16>>(row, n * apart, first));
    }
    hand_over(narrow_ring.empty + from.slot);

    wide_ring.wait_until_free(to);
    if (wide_notes != nullptr && thread_index() % 128 == 0) write(wide_notes + to.slot, note);
    WF_UNROLL for (int half = 0; half < 2 * count; ++half) {
      const int column = half / 2 * apart + half % 2 * 8;
      write(wide_tiles[to.slot].template at<Pack<To, 8>>(row, column, first),
            widen_half<To>(packs[half / 2], half % 2));
    }
    hand_over(wide_ring.full + to.slot);
  }
}

}  // namespace wf
