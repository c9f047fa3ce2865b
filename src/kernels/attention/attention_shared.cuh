// What the two sides of the attention kernel tell each other, through shared memory.
#pragma once

#include "scores.cuh"

namespace wf {

/// One tile of queries, against all the keys or one part of them. Its rows are `tokens` tokens of
/// `group` heads each.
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
  static constexpr int key_panels = (Body::head_steps + 3) / 4;
  static constexpr int value_panels = Body::value_columns / panel_width;
  static constexpr int query_panel_bytes = Body::tile_rows * panel_row_bytes;
  static constexpr int key_panel_bytes = Body::tile_keys * panel_row_bytes;
  static constexpr int depth = Body::depth;
  /// An item is read until its results are written, after its queries have been released.
  static constexpr int remembered_items = 4;

  char queries[Body::query_depth][key_panels * query_panel_bytes];
  char keys[Body::depth][key_panels * key_panel_bytes];
  char values[Body::depth][value_panels * key_panel_bytes];
  char staged[Body::staged_depth][Body::staged_bytes];
  Ring<Body::query_depth> query_ring;
  Ring<Body::staged_depth> staged_ring;
  Ring<Body::depth> key_ring;
  Ring<Body::depth> value_ring;
  Item items[remembered_items];
  int tiles[Body::depth];  // the first key's position, times four, plus flags
  int taken;
};

/// Whether a tile with these flags has data in `staged`.
template <class Body>
WF_DEVICE bool is_staged(int flags) {
  return Body::stages && (Body::stages_full_tiles || (flags & partly_hidden) != 0);
}

}  // namespace wf
