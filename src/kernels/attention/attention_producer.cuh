// Attention's producer warps. All take each item, and find the tiles that its queries can see. One
// loads the queries and keys, one the values, and two whatever is staged. Their lanes judge 32
// tiles at a time, and share the loads of small pages.
#pragma once

#include "staged.cuh"

namespace wf {

/// Keys and values go to a `Landing`: the `AttentionShared` itself, or else a `NarrowShared`.
template <class Body, class Landing>
struct Producer {
  using Shared = AttentionShared<Body>;
  static constexpr int keys = Body::tile_keys;
  static constexpr int producers_barrier = 4;  // after those of the consumers' ping-pong
  static constexpr int warps = Body::stages ? 4 : 2;
  enum : unsigned { for_keys, for_values, first_stager };

  const Body& body;
  Shared& shared;
  Landing& landing;
  const unsigned warp;
  const int lane = lane_index();
  Cursor<Body::query_depth> next_queries;
  Cursor<Landing::depth> next_tile;
  Cursor<Body::staged_depth> next_staged;
  int items_sent = 0;

  // ---- Items

  WF_DEVICE int end_of(int sequence) const {
    if (sequence < 0) return 0;
    return sequence < body.sequences ? body.query_end(score_at<Body>(sequence, 0, 0, 0))[0]
                                     : body.tokens;
  }
  /// Numbering each sequence's tiles from here on leaves room for all, whatever their lengths.
  WF_DEVICE int first_tile_of(int sequence) const {
    return sequence + body.tile_tokens.quotient(end_of(sequence - 1));
  }

  /// The last queries come first, since under a causal mask they take longest.
  WF_DEVICE Item item_at(int number) const {
    const auto [unit, across] = body.order.place(number);
    const int tile = body.query_tiles - 1 - across;
    const int heads = body.parts.quotient(unit);
    Item item{.batch = body.head_groups.quotient(heads),
              .head = body.head_groups.remainder(heads) * body.group.divisor,
              .token = tile * body.tile_tokens.divisor,
              .length = body.keys,
              .part = body.parts.remainder(unit)};
    int end = body.tokens;
    item.position = item.token;
    if constexpr (Body::paged) {
      // The tokens after the last end are one more sequence, with no keys.
      int sequence = 0;
      for (int first = 1; first <= body.sequences; first += warp_size) {
        const bool begun = first + lane <= body.sequences && first_tile_of(first + lane) <= tile;
        sequence += count_bits(vote(begun));
      }
      end = end_of(sequence);
      item.batch = minimum(sequence, body.sequences - 1);
      item.token =
          end_of(sequence - 1) + (tile - first_tile_of(sequence)) * body.tile_tokens.divisor;
      item.length = sequence == item.batch ? body.length(score_at<Body>(sequence, 0, 0, 0))[0] : 0;
      item.position = item.length - (end - item.token);
    }
    item.tokens = item.token < 0 ? 0 : minimum(end - item.token, body.tile_tokens.divisor);
    return item;
  }

  /// Waits for a buffer, and has lane 0 say what it will hold.
  WF_DEVICE Barrier* begin(auto& ring, auto at, int bytes, auto describe) const {
    ring.wait_until_free(at);
    sync_warp();
    if (lane == 0) {
      describe();
      arrive_expecting(ring.full + at.slot, bytes);
    }
    sync_warp();
    return ring.full + at.slot;
  }

  WF_DEVICE void send(const Item& item) {
    if (warp != for_keys) return;
    constexpr int box_rows = Body::packed ? 1 : Body::tile_rows;
    const int boxes = Body::packed ? item.tokens * body.group.divisor : minimum(item.tokens, 1);
    const int bytes = boxes * box_rows * Shared::Queries::panels * panel_row_bytes;
    const auto describe = [&] {
      write(shared.items + items_sent % Shared::remembered_items, item);
      if constexpr (Body::paged) write(shared.bad_pages + items_sent % Shared::remembered_items, 0);
    };
    Barrier* landed = begin(shared.query_ring, next_queries, bytes, describe);
    WF_NO_UNROLL for (int row = lane; row < boxes; row += warp_size) {
      const int matrix = (Body::paged ? 0 : item.batch * body.heads) + item.head;
      Loader::load(shared.queries[next_queries.slot], row, body.q,
                   item.token + body.group.quotient(row), matrix + body.group.remainder(row),
                   landed);
    }
    next_queries.advance();
    ++items_sent;
  }

  // ---- Keys and values

  /// Negative if the table's entry is out of range.
  WF_DEVICE int page_of(const Item& item, int key) const {
    return body.page(score_at<Body>(item.batch, 0, 0, body.slots.quotient(key)))[0];
  }

  /// Fetches a tile in boxes of `box_rows` keys. One that is not `wanted` becomes zeros.
  WF_DEVICE void fetch_keys(auto& tile, const Tiled& from, int box_rows, const Item& item,
                            int first, Barrier* landed, auto wanted) const {
    WF_NO_UNROLL for (int row = lane * box_rows; row < keys; row += warp_size * box_rows) {
      int y = first + row;
      int outer = item.batch;
      if (!wanted(y)) {
        y = -box_rows;
        outer = 0;
      } else if constexpr (Body::paged) {
        outer = maximum(page_of(item, y), 0);
        y = body.slots.remainder(y);
      }
      Loader::load(tile, row, from, y,
                   outer * body.key_heads + body.heads_per_key.quotient(item.head), landed);
    }
  }

  WF_DEVICE void send_keys(const Item& item, int first, int flags) const {
    if constexpr (Body::paged) {
      bool bad = false;
      WF_NO_UNROLL for (int row = lane * body.box_rows; row < keys;
                        row += warp_size * body.box_rows) {
        bad |= first + row < item.length && page_of(item, first + row) < 0;
      }
      if (vote(bad) != 0 && lane == 0)
        write(shared.bad_pages + (items_sent - 1) % Shared::remembered_items, 1);
    }
    const int slot = next_tile.slot;
    Barrier* landed = begin(landing.key_ring, next_tile, sizeof(landing.keys[0]),
                            [&] { write(landing.tiles + slot, 4 * first + flags); });
    fetch_keys(landing.keys[slot], body.k, body.box_rows, item, first, landed,
               [&](int key) { return key < item.length; });
  }

  /// A value that no query sees may be NaN, which a weight of zero would not stop. A tile that has
  /// any is fetched row by row, with zeros for those.
  WF_DEVICE void send_values(const Item& item, int first, int flags) const {
    const auto seen = [&](int key) {
      return key < item.length &&
             body.key_is_seen(score_at<Body>(item.batch, item.head, 0, key))[0];
    };
    UnseenKeys<keys> unseen;
    const bool may_hide = Body::hides_keys && (flags & partly_hidden) != 0;
    if (may_hide) unseen.find(first, [&](int key) { return !seen(key); });
    const bool by_rows = may_hide && unseen.any();
    Barrier* landed = begin(landing.value_ring, next_tile, sizeof(landing.values[0]), [&] {
      if constexpr (Body::widens) write(landing.value_tiles + next_tile.slot, flags);
    });
    if (!Body::paged && by_rows) {
      const int matrix = item.batch * body.key_heads + body.heads_per_key.quotient(item.head);
      return unseen.load(landing.values[next_tile.slot], body.v_rows, body.v_eights, first, matrix,
                         landed);
    }
    fetch_keys(landing.values[next_tile.slot], by_rows ? body.v_rows : body.v,
               by_rows ? 1 : body.box_rows, item, first, landed,
               [&](int key) { return by_rows ? seen(key) : key < item.length; });
  }

  WF_DEVICE void stage(const Item& item, int first) {
    shared.staged_ring.wait_until_free(next_staged);
    body.each_staged(score_at<Body>(item.batch, item.head, 0, 0), [&](auto array) {
      array.template fetch<Body::tile_rows, keys>(shared.staged[next_staged.slot], item, first,
                                                  thread_index() - first_stager * warp_size,
                                                  2 * warp_size);
    });
    wait_for_copies();
    arrive(shared.staged_ring.full + next_staged.slot);
    next_staged.advance();
  }

  WF_DEVICE void send_tile(const Item& item, int first, int flags) {
    if (warp == for_keys) {
      send_keys(item, first, flags);
    } else if (warp == for_values) {
      send_values(item, first, flags);
    } else if (is_staged<Body>(flags)) {
      stage(item, first);
    }
    next_tile.advance();
  }

  WF_DEVICE int state_of(const Item& item, int tile) const {
    const auto at = [&](int position) {
      const int query_tile = body.tile_tokens.quotient(maximum(position, 0));
      return body.tile_state(score_at<Body>(item.batch, item.head, query_tile, tile))[0];
    };
    // A paged sequence's queries may straddle two of the tiles that the mask was judged on.
    int state = at(item.position);
    if (Body::paged && at(item.position + item.tokens - 1) != state) state = partial_tile;
    return (tile + 1) * keys > item.length ? minimum<int>(state, partial_tile) : state;
  }

  /// The nearest keys come first, since they tend to hold the largest score. A tile is sent once
  /// the next is found, or it is known to be the last.
  WF_DEVICE void send_tiles(const Item& item) {
    const int tiles = (item.length + keys - 1) / keys;
    const int share = body.parts.quotient(tiles + body.parts.divisor - 1);
    const int begin = item.part * share;
    int found = -1;
    int flags = partly_hidden;
    WF_NO_UNROLL for (int end = minimum(begin + share, tiles); end > begin; end -= warp_size) {
      const int state = end - 1 - lane >= begin ? state_of(item, end - 1 - lane) : empty_tile;
      const unsigned partial = vote(state == partial_tile);
      WF_NO_UNROLL for (unsigned left = vote(state != empty_tile); left != 0; left &= left - 1) {
        if (found >= 0) send_tile(item, found * keys, flags);
        const int which = count_bits(~left & (left - 1));
        found = end - 1 - which;
        flags = has_bit(partial, which) ? partly_hidden : 0;
      }
    }
    // Queries that see nothing get one tile past the end.
    send_tile(item, (found >= 0 ? found : tiles) * keys, flags | ends_item);
  }

  /// Where items differ in length, each block takes the next that nobody has.
  WF_DEVICE int take() const {
    if (thread_index() == 0) write(&shared.taken, atomic_add(body.taken, 1));
    sync_named(producers_barrier, warps * warp_size);
    const int taken = from_first_lane(read(&shared.taken));
    sync_named(producers_barrier, warps * warp_size);
    return taken;
  }

  WF_DEVICE void run() {
    WF_NO_UNROLL for (int number = block_index(); number < body.items;
                      number = body.blocks + (body.shares_items ? take() : number)) {
      if (const Item item = item_at(number); item.tokens > 0) {
        send(item);
        send_tiles(item);
      }
    }
    send(Item{});
    if constexpr (Body::widens) {
      int* notes = warp == for_keys ? landing.tiles : landing.value_tiles;
      begin(warp == for_keys ? landing.key_ring : landing.value_ring, next_tile, 0,
            [&] { write(notes + next_tile.slot, +no_more_tiles); });
    }
  }
};

}  // namespace wf
