// What attention's producers and consumers tell each other, through shared memory.
#pragma once

#include "items.cuh"

namespace wf {

template <class Body>
struct AttentionShared {
  using Queries = QueriesOf<Body>;
  static constexpr int depth = Body::depth;
  /// An item is read until its results are written, after its queries have been released.
  static constexpr int remembered_items = 4;

  Queries queries[Body::query_depth];
  KeysOf<Body> keys[Body::depth];
  ValuesOf<Body> values[Body::depth];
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

}  // namespace wf
