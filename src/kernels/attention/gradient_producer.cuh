// The backward kernel's producer warp. It takes items, and loads the tiles that matter.
#pragma once

#include "scores.cuh"

namespace wf {

/// A tile of the block's own rows: queries, or keys.
struct RowItem {
  int batch;
  int head;
  int first;  // negative after the last item
};

/// Aligned, so that it is one load.
struct alignas(16) ColumnTile {
  int head;   // of the queries
  int first;  // times four, plus flags
  int has_shifts = 0;
};

/// What each query brings besides. Its weights are 2^(scale (score - shift) - offset). The shift is
/// zero, unless the scores are so large that the offset alone would be too coarse; or +inf, if the
/// query sees no key.
enum class Statistic { offset, delta, shift };

/// Some rows of q and d_out, or of k and v. The *inner* arrays make the scores, and the *outer*
/// ones the cotangents of their weights.
template <class Body, int Rows>
struct KeyTile {
  using Inner = SharedTile<typename Body::Element, Rows, 16 * Body::inner_steps>;
  using Outer = SharedTile<typename Body::Element, Rows, 16 * Body::outer_steps>;
  Inner inner;
  Outer outer;

  WF_DEVICE auto outer_address() const { return inner.address().template then<Outer>(); }
};

template <class Body, int Rows>
struct QueryTile : KeyTile<Body, Rows> {
  SharedTile<float, (Rows > 64 ? 16 : 8), 32> statistics;  // a row has eight queries' of each kind

  /// Where queries are an accumulator's columns.
  WF_DEVICE float statistic(Cell<Rows> cell, Statistic which) const {
    // In two terms, so that the first can be a constant in the instruction.
    const unsigned start = swizzled(cell.block(), 32 * static_cast<int>(which));
    const char* pair = statistics_start() + (start & ~16U) + (8 * quad_lane() ^ (start & 16));
    return read(reinterpret_cast<const Pack<float, 2>*>(pair))[cell.side()];
  }
  WF_DEVICE float statistic(unsigned query, Statistic which) const {
    const unsigned at = swizzled(query / 8, 32 * static_cast<int>(which) + query % 8 * 4);
    return read(reinterpret_cast<const float*>(statistics_start() + at));
  }
  WF_DEVICE auto statistics_start() const {
    return reinterpret_cast<const char*>(this) + sizeof(KeyTile<Body, Rows>);
  }
};

template <class Body>
struct GradientShared {
  using Own = Select<Body::by_keys, KeyTile<Body, Body::rows>, QueryTile<Body, Body::rows>>;
  using Other = Select<Body::by_keys, QueryTile<Body, Body::columns>, KeyTile<Body, Body::columns>>;

  Own own[Body::own_depth];
  Other other[Body::depth];
  char exchange[Body::exchange_bytes];  // for ds, on its way from one thread to another
  Barrier ds_written[2];
  Ring<Body::own_depth> own_ring;
  Ring<Body::depth> other_ring;
  RowItem items[Body::own_depth];
  ColumnTile tiles[Body::depth];
};

/// Of a row and a column, whichever is the query.
template <class Body>
WF_DEVICE typename Body::At crossing(int batch, int head, int row, int column) {
  return Body::by_keys ? score_at<Body>(batch, head, column, row)
                       : score_at<Body>(batch, head, row, column);
}

template <class Body>
struct GradientProducer {
  using Shared = GradientShared<Body>;
  static constexpr int columns = Body::columns;

  const Body& body;
  Shared& shared;
  const int lane = lane_index();
  Cursor<Body::own_depth> next_item;
  Cursor<Body::depth> next_tile;
  bool has_shifts = false;  // among the queries that were last fetched

  /// Under a causal mask, the first keys and the last queries take longest, so they come first.
  WF_DEVICE RowItem item_at(int number) const {
    const auto [unit, across] = body.order.place(number);
    return {body.row_heads.quotient(unit), body.row_heads.remainder(unit),
            (Body::by_keys ? across : body.row_tiles - 1 - across) * Body::rows};
  }

  /// A key that no query sees may be NaN, which a cotangent of zero would not keep out of dq.
  WF_DEVICE bool is_unseen(int batch, int first_head, int key) const {
    bool unseen = key < (Body::by_keys ? body.row_count : body.column_count);
    WF_NO_UNROLL for (int head = first_head; unseen && head < first_head + heads_of_item();
                      ++head) {
      unseen = !body.key_is_seen(score_at<Body>(batch, head, 0, key))[0];
    }
    return unseen;
  }

  /// A query past the end pretends to be the last: with no branch, a tile's loads overlap.
  WF_DEVICE float shift_of(int matrix, unsigned query) const {
    query = minimum<unsigned>(query, (Body::by_keys ? body.column_count : body.row_count) - 1);
    return read(body.query_statistics + matrix * body.matrix_statistics + query / 8 * 32 +
                8 * static_cast<int>(Statistic::shift) + query % 8);
  }

  /// Keys meet the queries of all the heads that share them (GQA).
  WF_DEVICE int heads_of_item() const { return Body::by_keys ? body.heads_per_key.divisor : 1; }

  /// Fills a buffer, and has lane 0 say what it will hold. A key that `is_hidden`, or a query that
  /// sees nothing, becomes zeros, for which the tile is fetched row by row.
  template <class Tile>
  WF_DEVICE void fetch(auto& ring, auto& at, Tile& to, const Tiled& inner, const Tiled& outer,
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
      if (!by_rows) Loader::load(to.inner, 0, inner, first, matrix, landed);
      if (!by_rows || !queries) Loader::load(to.outer, 0, outer, first, matrix, landed);
      if constexpr (queries)
        Loader::load(to.statistics, 0, body.statistics, first / 8, matrix, landed);
    }
    sync_warp();
    if constexpr (queries) {
      WF_NO_UNROLL for (int row = lane; by_rows && row < rows; row += warp_size) {
        const int y = is_blind(row) ? -1 : first + row;
        Loader::load(to.inner, row, body.query_rows, y, matrix, landed);
        Loader::load(to.outer, row, body.d_out_rows, y, matrix, landed);
      }
    } else if (by_rows) {
      unseen.load(to.inner, body.key_rows, body.key_eights, first, matrix, landed);
    }
    at.advance();
  }

  WF_DEVICE void send(const RowItem& item) {
    fetch(
        shared.own_ring, next_item, shared.own[next_item.slot], body.own, body.own_outer,
        item.first, item.batch * body.row_heads.divisor + item.head,
        [&](int key) { return is_unseen(item.batch, item.head * heads_of_item(), key); },
        [&] { write(shared.items + next_item.slot, item); });
  }

  WF_DEVICE void send_tile(const RowItem& item, ColumnTile tile) {
    const int matrix = Body::by_keys
                           ? item.batch * body.heads + tile.head
                           : item.batch * body.key_heads + body.heads_per_key.quotient(tile.head);
    fetch(
        shared.other_ring, next_tile, shared.other[next_tile.slot], body.other, body.other_outer,
        tile.first / 4, matrix,
        [&](int key) {
          return (tile.first & partly_hidden) != 0 && is_unseen(item.batch, tile.head, key);
        },
        [&] {  // shifts are rare, so only partial tiles apply them
          write(shared.tiles + next_tile.slot,
                {tile.head, tile.first | (has_shifts ? partly_hidden : 0), has_shifts});
        });
  }

  WF_DEVICE int state_of(const RowItem& item, int head, int tile) const {
    const int state =
        body.tile_state(crossing<Body>(item.batch, head, item.first / Body::rows, tile))[0];
    // Rows past the end have sums of their own, which nobody reads, but they would add to dq.
    const bool ragged = (tile + 1) * columns > body.column_count ||
                        (Body::adds_dq && item.first + Body::rows > body.row_count);
    return ragged ? minimum<int>(state, partial_tile) : state;
  }

  /// A tile is sent once the next is found, or it is known to be the last.
  WF_DEVICE void send_tiles(const RowItem& item) {
    const int tiles = (body.column_count + columns - 1) / columns;
    const int heads = heads_of_item();
    ColumnTile found{item.head * heads, -1};
    WF_NO_UNROLL for (int head = item.head * heads; head < (item.head + 1) * heads; ++head) {
      WF_NO_UNROLL for (int first = 0; first < tiles; first += warp_size) {
        const int state = first + lane < tiles ? state_of(item, head, first + lane) : empty_tile;
        const unsigned partial = vote(state == partial_tile);
        WF_NO_UNROLL for (unsigned left = vote(state != empty_tile); left != 0; left &= left - 1) {
          if (found.first >= 0) send_tile(item, found);
          const int which = count_bits(~left & (left - 1));
          found = {head,
                   4 * columns * (first + which) + (has_bit(partial, which) ? partly_hidden : 0)};
        }
      }
    }
    // Rows that meet nothing get one tile past the end.
    if (found.first < 0) found.first = 4 * columns * tiles + partly_hidden;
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
