// What attention's producers and consumers tell each other, through shared memory.
#pragma once

#include "items.cuh"
#include "softmax.cuh"

namespace wf {

/// What a thread tells its twin in the follower (follower.cuh), of each tile.
template <class Body>
struct alignas(16) Handover {
  WeightPiece<Body> weights;
  RowVector<float> rescale;
  WeightingOf<Body> softmax;
  int tile;
};

/// A `T` for each thread of a warpgroup, in vectors that lie side by side with their neighbours'.
template <class T>
struct Mailbox {
  using Vector = Pack<unsigned, 4>;
  static constexpr int count = sizeof(T) / sizeof(Vector);
  using Vectors = PerElement<Vector, count>;
  Vector places[count][128];

  WF_DEVICE void put(const T& value) {
    const auto vectors = bit_cast<Vectors>(value);
    WF_UNROLL for (int i = 0; i < count; ++i) write(places[i] + thread_index() % 128, vectors[i]);
  }
  WF_DEVICE T get() const {
    Vectors vectors;
    WF_UNROLL for (int i = 0; i < count; ++i) vectors[i] = read(places[i] + thread_index() % 128);
    return bit_cast<T>(vectors);
  }
};

template <class Body>
struct AttentionShared {
  using Queries = QueriesOf<Body>;
  static constexpr int depth = Body::depth;
  /// An item is read until its results are written, after its queries have been released.
  static constexpr int remembered_items = 4;

  Queries queries[Body::query_depth];
  KeysOf<Body> keys[Body::depth];
  // If `latent`, the values are the keys' first columns.
  Select<Body::latent, char, ValuesOf<Body>> values[Body::depth];
  Select<Body::has_follower, Mailbox<Handover<Body>>, char> handover;
  alignas(16) char staged[Body::staged_depth][Body::staged_bytes];
  Ring<1> handover_ring;
  Ring<Body::query_depth> query_ring;
  Ring<Body::staged_depth> staged_ring;
  Ring<Body::depth> key_ring;
  Ring<Body::depth> value_ring;
  Item items[remembered_items];
  int tiles[Body::depth];  // 4 × the first key + flags: 513 is key 128, partly hidden
  int taken;
  int bad_pages[remembered_items];  // whether an item has met one, which makes its results NaN

  /// Unless FP8 is widened.
  WF_DEVICE void initialize() {
    constexpr int leaders = Body::tile_rows / 16, all = leaders + (Body::has_follower ? 4 : 0);
    query_ring.initialize(warp_size * leaders);
    key_ring.initialize(Body::latent ? all : leaders);
    value_ring.initialize(all);
    staged_ring.initialize(warp_size * leaders, 2 * warp_size);
    if constexpr (Body::has_follower) handover_ring.initialize(128, 128);
  }
};

}  // namespace wf
