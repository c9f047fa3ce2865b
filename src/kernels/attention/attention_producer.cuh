// Attention's producer warps. All take each item, and find the tiles that its queries can see. One
// loads the queries and keys, one the values, and two whatever is staged. Their lanes share the
// loads of small pages.
#pragma once

#include "attention_shared.cuh"
#include "staged.cuh"

namespace wf {

/// Keys and values go to a `Landing`: the `AttentionShared` itself, or else a `NarrowShared`.
template <class Body, class Landing>
struct Producer : Items<Body> {
  using Base = Items<Body>;
  using Base::body, Base::lane, Base::item_at, Base::tiles_of, Base::next_tile_of, Base::tile_count;
  using Base::find_query, Base::find_key, Base::is_seen, Base::has_bad_page;
  using Shared = AttentionShared<Body>;
  static constexpr int keys = Body::tile_keys;
  static constexpr int producers_barrier = 4;  // after those of the consumers' ping-pong
  static constexpr int warps = Body::stages ? 4 : 2;
  enum : unsigned { for_keys, for_values, first_stager };

  Shared& shared;
  Landing& landing;
  const unsigned warp;
  Cursor<Body::query_depth> next_queries;
  Cursor<Landing::depth> next_tile;
  Cursor<Body::staged_depth> next_staged;
  int items_sent = 0;

  // ---- Items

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
    const int box_rows = Body::packed ? body.group.divisor : Body::tile_rows;
    const int boxes = Body::packed ? item.tokens : minimum(item.tokens, 1);
    const int bytes = boxes * box_rows * Shared::Queries::panels * panel_row_bytes;
    const auto describe = [&] {
      write(shared.items + items_sent % Shared::remembered_items, item);
      if constexpr (Body::paged) write(shared.bad_pages + items_sent % Shared::remembered_items, 0);
    };
    Barrier* landed = begin(shared.query_ring, next_queries, bytes, describe);
    WF_NO_UNROLL for (int row = lane * box_rows; row < boxes * box_rows;
                      row += warp_size * box_rows) {
      const auto [y, matrix] = find_query(item, row);
      TmaLoader::load(shared.queries[next_queries.slot], row, body.q, y, matrix, landed);
    }
    next_queries.advance();
    ++items_sent;
  }

  // ---- Keys and values

  /// Fetches a tile in boxes of `box_rows` keys. One that is not `wanted` becomes zeros.
  WF_DEVICE void fetch_keys(auto& tile, const TmaTiled& from, int box_rows, const Item& item,
                            int first, Barrier* landed, auto wanted) const {
    WF_NO_UNROLL for (int row = lane * box_rows; row < keys; row += warp_size * box_rows) {
      const auto [y, matrix] = find_key(item, first + row, wanted(first + row), -box_rows);
      TmaLoader::load(tile, row, from, y, matrix, landed);
    }
  }

  WF_DEVICE void send_keys(const Item& item, int first, int flags) const {
    if constexpr (Body::paged) {
      if (has_bad_page(item, first) && lane == 0)
        write(shared.bad_pages + (items_sent - 1) % Shared::remembered_items, 1);
    }
    auto& tile = landing.keys[next_tile.slot];
    const auto describe = [&] { write(landing.tiles + next_tile.slot, 4 * first + flags); };
    if constexpr (Body::latent)
      return send_seen(item, first, flags, landing.key_ring, tile, describe);
    Barrier* landed = begin(landing.key_ring, next_tile, sizeof(tile), describe);
    fetch_keys(tile, body.k, body.box_rows, item, first, landed,
               [&](int key) { return key < item.length; });
  }

  /// For values, or keys that are `latent`. A tile with some that no query sees is fetched row by
  /// row, with zeros for those.
  WF_DEVICE void send_seen(const Item& item, int first, int flags, auto& ring, auto& tile,
                           auto describe) const {
    const auto seen = [&](int key) { return is_seen(item, key); };
    UnseenKeys<keys> unseen;
    const bool may_hide = Body::hides_keys && (flags & partly_hidden) != 0;
    if (may_hide) unseen.find(first, [&](int key) { return !seen(key); });
    const bool by_rows = may_hide && unseen.any();
    Barrier* landed = begin(ring, next_tile, sizeof(tile), describe);
    if (!Body::paged && by_rows) {
      const int matrix = find_key(item, first).matrix;
      return unseen.load(tile, body.v_rows, body.v_eights, first, matrix, landed);
    }
    fetch_keys(tile, by_rows ? body.v_rows : body.v, by_rows ? 1 : body.box_rows, item, first,
               landed, [&](int key) { return by_rows ? seen(key) : key < item.length; });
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
      if constexpr (!Body::latent) {
        send_seen(item, first, flags, landing.value_ring, landing.values[next_tile.slot], [&] {
          if constexpr (Body::widens) write(landing.value_tiles + next_tile.slot, flags);
        });
      }
    } else if (is_staged<Body>(flags)) {
      stage(item, first);
    }
    next_tile.advance();
  }

  /// A tile is sent once the next is found, or it is known to be the last.
  WF_DEVICE void send_tiles(const Item& item) {
    auto tiles = tiles_of(item);
    int found = no_more_tiles;
    WF_NO_UNROLL for (int next; (next = next_tile_of(item, tiles)) >= 0; found = next) {
      if (found >= 0) send_tile(item, found / 4U, found % 4U);
    }
    // Queries that see nothing get one tile past the end.
    if (found < 0) found = 4 * tile_count(item) * keys + partly_hidden;
    send_tile(item, found / 4U, found % 4U | ends_item);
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
