// What attention's producers and consumers tell each other, through shared memory.
#pragma once

#include "scores.cuh"

namespace wf {

/// One tile of queries, against all the keys or one part of them (split-KV). Its rows are `tokens`
/// tokens of `group` heads each, where those share their keys (GQA packing).
struct Item {
  int batch;
  int head;      // the first
  int token;     // the first, in q
  int position;  // of that token in its sequence
  int tokens;    // none after the last item
  int length;    // of the sequence
  int part;
};

template <class Body>
struct AttentionShared {
  using Queries = SharedTile<typename Body::Element, Body::tile_rows, 16 * Body::head_steps>;
  using Keys = SharedTile<typename Body::Element, Body::tile_keys, Queries::columns>;
  using Values = SharedTile<typename Body::Weight, Body::tile_keys, Body::value_columns>;
  static constexpr int depth = Body::depth;
  /// An item is read until its results are written, after its queries have been released.
  static constexpr int remembered_items = 4;

  Queries queries[Body::query_depth];
  Keys keys[Body::depth];
  Values values[Body::depth];
  char staged[Body::staged_depth][Body::staged_bytes];
  Ring<Body::query_depth> query_ring;
  Ring<Body::staged_depth> staged_ring;
  Ring<Body::depth> key_ring;
  Ring<Body::depth> value_ring;
  Item items[remembered_items];
  int tiles[Body::depth];  // 4 × the first key + flags: 513 is key 128, partly hidden
  int taken;
  int bad_pages[remembered_items];  // whether an item has met one, which makes its results NaN
};

constexpr int no_more_tiles = -1;  // in place of a position and flags

/// Whether a tile with these flags has data in `staged`.
template <class Body>
WF_DEVICE bool is_staged(int flags) {
  return Body::stages && (Body::stages_full_tiles || (flags & partly_hidden) != 0);
}

}  // namespace wf
