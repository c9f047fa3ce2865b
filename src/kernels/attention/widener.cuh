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
  using Wide = AttentionShared<Body>;
  static constexpr int key_panels = (Wide::key_panels + 1) / 2;
  static constexpr int value_panels = (Wide::value_panels + 1) / 2;
  static constexpr int depth = Body::narrow_depth;
  static constexpr int no_more = -1;  // in place of a tile

  char keys[depth][key_panels * Wide::key_panel_bytes];
  char values[depth][value_panels * Wide::key_panel_bytes];
  Wide wide;
  Ring<depth> key_ring;
  Ring<depth> value_ring;
  int tiles[depth];
  int value_tiles[depth];
};

/// Turns the first `Chunks` runs of 16 elements in each row from `From` to `To`.
template <class Body, class To, class From, int Chunks>
struct Widener {
  using Narrow = NarrowShared<Body>;
  static constexpr int threads_per_row = 128 / Body::tile_keys;
  static constexpr int count = (Chunks + threads_per_row - 1) / threads_per_row;

  // Neighbouring lanes take one chunk of neighbouring rows, which the swizzle puts in other banks.
  const unsigned row = thread_index() % Body::tile_keys;
  const unsigned first_chunk = thread_index() % 128 / Body::tile_keys;
  Pack<From, 16> chunks[count];

  /// Where this thread's `n`th chunk lies, `within` it, in a tile whose chunks have `size` bytes.
  WF_DEVICE auto* place(auto* tile, int n, int size, int within = 0) const {
    const int byte = n * threads_per_row * size + within;  // a constant, for the row's first thread
    return tile + byte / panel_row_bytes * Narrow::Wide::key_panel_bytes +
           swizzled(row, first_chunk * size + byte % panel_row_bytes);
  }

  WF_DEVICE void load(const char* tile) {
    WF_UNROLL for (int n = 0; n < count; ++n) {
      chunks[n] = read(reinterpret_cast<const Pack<From, 16>*>(place(tile, n, 16)));
    }
  }

  static WF_DEVICE unsigned widened(unsigned short pair) {
    if constexpr (is_same<From, float8_e5m2> && is_same<To, float16>) {
      return (pair << 8 & 0xff00U) | (pair & 0xff00U) << 16;  // each is a float16's upper byte
    } else {
      return widen_pair<To, From>(pair);
    }
  }

  WF_DEVICE void store(char* tile) const {
    WF_UNROLL for (int half = 0; half < 2 * count; ++half) {
      Pack<To, 8> wide;
      WF_UNROLL for (int i = 0; i < 4; ++i) {
        const unsigned word = chunks[half / 2].words[half % 2 * 2 + i / 2];
        wide.words[i] = widened(word >> i % 2 * 16);
      }
      write(reinterpret_cast<Pack<To, 8>*>(place(tile, half / 2, 32, half % 2 * 16)), wide);
    }
  }

  /// One arrival for the warp, after which tensor copies and products may touch what it did.
  static WF_DEVICE void hand_over(Barrier* barrier) {
    fence_tensor_units();
    sync_warp();
    if (lane_index() == 0) arrive(barrier);
  }

  /// What the producer says of each tile is in `notes`, and goes on to `wide_notes` if it is given.
  WF_DEVICE void run(auto& narrow_ring, const auto& narrow_tiles, const int* notes, auto& wide_ring,
                     auto& wide_tiles, int* wide_notes = nullptr) {
    Cursor<Narrow::depth> from;
    Cursor<Body::depth> to;
    WF_NO_UNROLL for (;; from.advance(), to.advance()) {
      narrow_ring.wait_until_full(from);
      const int note = read(notes + from.slot);
      if (note == Narrow::no_more) return;
      load(narrow_tiles[from.slot]);
      hand_over(narrow_ring.empty + from.slot);

      wide_ring.wait_until_free(to);
      if (wide_notes != nullptr && thread_index() % 128 == 0) write(wide_notes + to.slot, note);
      store(wide_tiles[to.slot]);
      hand_over(wide_ring.full + to.slot);
    }
  }
};

}  // namespace wf
