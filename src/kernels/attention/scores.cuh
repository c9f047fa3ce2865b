// What attention's forward and backward kernels share: tiles of scores, and the rows around them.
#pragma once

#include "pipeline.cuh"
#include "reductions.cuh"
#include "tiles.cuh"

namespace wf {

/// A body has the user's functions: `score` for tiles that are wholly visible, `visible` and
/// `partial_score` for the others, and `weight`.
template <class Body>
concept ScoresBody = PackedBody<Body> && requires(const Body& body, typename Body::At at) {
  needs(body.weight(at, nullptr), body.tile_state(at), body.key_is_seen(at), body.hides_keys,
        body.scale, body.natural_scale, body.depth, body.items, body.blocks, body.order,
        body.shares_items, body.taken, body.heads, body.key_heads, body.heads_per_key, body.out,
        body.out_strides);
};

/// What the body's `tile_state` says.
enum : int { empty_tile, partial_tile, full_tile };

/// What a producer says of a tile.
enum : int { partly_hidden = 1, ends_item = 2 };

template <class Body>
WF_DEVICE typename Body::At score_at(int batch, int head, int query, int key, Mask mask = 1) {
  return {{batch, head, query, key}, mask};
}

}  // namespace wf
