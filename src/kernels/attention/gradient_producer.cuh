// The backward kernel's producer warp. It takes items, and loads the tiles that matter.
#pragma once

#include "gradient_items.cuh"

namespace wf {

template <class Body>
struct GradientShared {
  OwnTile<Body> own[Body::own_depth];
  OtherTile<Body> other[Body::depth];
  char exchange[Body::exchange_bytes];  // for ds, on its way from one thread to another
  Barrier ds_written[2];
  Ring<Body::own_depth> own_ring;
  Ring<Body::depth> other_ring;
  RowItem items[Body::own_depth];
  ColumnTile tiles[Body::depth];
};

template <class Body>
struct GradientProducer : GradientItems<Body> {
  using Shared = GradientShared<Body>;
  using Base = GradientItems<Body>;
  using Base::body, Base::item_at, Base::matrix_of, Base::is_unseen, Base::next_tile_of;

  Shared& shared;
  const int lane = lane_index();
  Cursor<Body::own_depth> next_item;
  Cursor<Body::depth> next_tile;
  bool has_shifts = false;  // among the queries that were last fetched

  /// A query past the end pretends to be the last: with no branch, a tile's loads overlap.
  WF_DEVICE float shift_of(int matrix, unsigned query) const {
    query = minimum<unsigned>(query, (Body::by_keys ? body.column_count : body.row_count) - 1);
    return read(body.query_statistics + matrix * body.matrix_statistics + query / 8 * 32 +
                8 * static_cast<int>(Statistic::shift) + query % 8);
  }

  /// Fills a buffer, and has lane 0 say what it will hold. A key that `is_hidden`, or a query that
  /// sees nothing, becomes zeros, for which the tile is fetched row by row.
  template <class Tile>
  WF_DEVICE void fetch(auto& ring, auto& at, Tile& to, const TmaTiled& inner, const TmaTiled& outer,
                       int first, int matrix, auto is_hidden, auto describe) {
    constexpr int rows = Tile::Inner::rows;
    constexpr bool queries = is_same<Tile, QueryTile<Body, rows>>;
    const auto is_blind = [&](int row) {
      return shift_of(matrix, first + row) == extreme<float, true>();
    };
    UnseenKeys<rows> unseen;
    bool by_rows = false;
    if constexpr (queries) {
      bool shifted = false;
      WF_UNROLL for (int row = 0; row < rows; row += warp_size) {
        shifted |= shift_of(matrix, first + row + lane) != 0;
      }
      has_shifts = vote(shifted) != 0;
      if (has_shifts) {
        WF_NO_UNROLL for (int row = lane; row < rows; row += warp_size) by_rows |= is_blind(row);
        by_rows = vote(by_rows) != 0;
      }
    } else if constexpr (Body::hides_keys) {
      unseen.find(first, is_hidden);
      by_rows = unseen.any();
    }
    ring.wait_until_free(at);
    if constexpr (queries) acquire_for_refill();  // the consumers read the statistics themselves
    sync_warp();
    Barrier* landed = ring.full + at.slot;
    if (lane == 0) {
      describe();
      arrive_expecting(landed, sizeof(Tile));
      if (!by_rows) TmaLoader::load(to.inner, 0, inner, first, matrix, landed);
      if (!by_rows || !queries) TmaLoader::load(to.outer, 0, outer, first, matrix, landed);
      if constexpr (queries)
        TmaLoader::load(to.statistics, 0, body.statistics, first / 8, matrix, landed);
    }
    sync_warp();
    if constexpr (queries) {
      WF_NO_UNROLL for (int row = lane; by_rows && row < rows; row += warp_size) {
        const int y = is_blind(row) ? -1 : first + row;
        TmaLoader::load(to.inner, row, body.query_rows, y, matrix, landed);
        TmaLoader::load(to.outer, row, body.d_out_rows, y, matrix, landed);
      }
    } else if (by_rows) {
      unseen.load(to.inner, body.key_rows, body.key_eights, first, matrix, landed);
    }
    at.advance();
  }

  WF_DEVICE void send(const RowItem& item) {
    fetch(
        shared.own_ring, next_item, shared.own[next_item.slot], body.own, body.own_outer,
        item.first, matrix_of(item), [&](int key) { return is_unseen(item, key); },
        [&] { write(shared.items + next_item.slot, item); });
  }

  WF_DEVICE void send_tile(const RowItem& item, ColumnTile tile) {
    fetch(
        shared.other_ring, next_tile, shared.other[next_tile.slot], body.other, body.other_outer,
        tile.first / 4, matrix_of(item, tile), [&](int key) { return is_unseen(item, tile, key); },
        [&] {  // shifts are rare, so only partial tiles apply them
          write(shared.tiles + next_tile.slot,
                {tile.head, tile.first | (has_shifts ? partly_hidden : 0), has_shifts});
        });
  }

  /// A tile is sent once the next is found, or it is known to be the last.
  WF_DEVICE void send_tiles(const RowItem& item) {
    auto tiles = this->tiles_of(item);
    ColumnTile found{tiles.head, no_more_tiles};
    WF_NO_UNROLL for (ColumnTile next; (next = next_tile_of(item, tiles)).first >= 0;
                      found = next) {
      if (found.first >= 0) send_tile(item, found);
    }
    // Rows that meet nothing get one tile past the end.
    if (found.first < 0) found.first = 4 * Body::columns * this->tile_count() + partly_hidden;
    send_tile(item, {found.head, found.first | ends_item});
  }

  WF_DEVICE void run() {
    WF_NO_UNROLL for (int number = block_index(); number < body.items; number += body.blocks) {
      const RowItem item = item_at(number);
      send(item);
      send_tiles(item);
      // Where items differ in length, each block takes the next that nobody has.
      if (body.shares_items) number = from_first_lane(lane == 0 ? atomic_add(body.taken, 1) : 0);
    }
    if (lane != 0) return;
    shared.own_ring.wait_until_free(next_item);
    write(shared.items + next_item.slot, RowItem{0, 0, -1});
    arrive(shared.own_ring.full + next_item.slot);
  }
};

}  // namespace wf
