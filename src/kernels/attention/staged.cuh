// What the user's functions read at each key, or at each score, travels with the keys: a tile of
// it is copied to shared memory. The body describes each such array by a `StagedArray`.
#pragma once

#include "items.cuh"

namespace wf {

/// Whether a tile with these flags has data in `staged`.
template <class Body>
WF_DEVICE bool is_staged(int flags) {
  return Body::stages && (Body::stages_full_tiles || (flags & partly_hidden) != 0);
}

/// An array's part in a tile. With a `Pitch` of zero, it is one row that all queries share.
template <class T, int Offset, int Pitch>
struct StagedArray {
  const T* start;        // at query 0 and key 0
  long long query_step;  // in elements
  long long key_step;

  /// By `threads` threads. Rows past the end repeat the last. Keys past it are not read, but for
  /// the first of a tile that has no others.
  template <int Rows, int Keys>
  WF_DEVICE void fetch(char* buffer, const Item& item, int first, int thread, int threads) const {
    constexpr int pack_size = 16 / sizeof(T);
    constexpr int row_packs = Keys / pack_size;
    WF_NO_UNROLL for (int n = thread; n < (Pitch == 0 ? 1 : Rows) * row_packs; n += threads) {
      const int row = n / row_packs;
      const int key = first + n % row_packs * pack_size;
      const T* from = start + (item.position + minimum(row, item.tokens - 1)) * query_step;
      T* to = reinterpret_cast<T*>(buffer + Offset + row * Pitch) + (key - first);
      if (key >= item.length && key > first) continue;
      if (key_step == 1 && key < item.length && past_boundary<pack_size>(from + key) == 0) {
        copy_at_most(to, from + key, minimum(item.length - key, pack_size) * sizeof(T));
        continue;
      }
      constexpr int run = pack_size < 4 ? pack_size : 4;  // loads in flight
      Pack<T, run> some;
      WF_NO_UNROLL for (int i = 0; i < pack_size; i += run) {
        if (i == 0 || key + i - run < item.length) {
          some = {};
          WF_UNROLL for (int j = 0; j < run; ++j) {
            some.set_bits(j, read_bits(from + minimum(key + i + j, item.length - 1) * key_step));
          }
        }
        write(reinterpret_cast<Pack<T, run>*>(to + i), some);
      }
    }
  }
};

/// Gives the body's functions the staged elements of one score, or of a pair.
template <class Body, int Count>
struct Staged {
  const char* buffer;
  int row;
  int column;

  template <class T>
  WF_DEVICE Pack<T, 2> get(int offset, const T*, auto, Mask) const {
    const T* at = reinterpret_cast<const T*>(buffer + offset + row * Body::pitch(offset)) + column;
    if constexpr (Count == 2) return read(reinterpret_cast<const Pack<T, 2>*>(at));
    Pack<T, 2> one{};
    one.set_bits(0, read_bits(at));
    return one;
  }
};

}  // namespace wf
