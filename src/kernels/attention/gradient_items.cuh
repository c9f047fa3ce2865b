// The backward pass's work, cut into items: the rows that a block keeps, and the tiles of the other
// side that they meet.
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
using OwnTile = Select<Body::by_keys, KeyTile<Body, Body::rows>, QueryTile<Body, Body::rows>>;
template <class Body>
using OtherTile =
    Select<Body::by_keys, QueryTile<Body, Body::columns>, KeyTile<Body, Body::columns>>;

/// Of a row and a column, whichever is the query.
template <class Body>
WF_DEVICE typename Body::At crossing(int batch, int head, int row, int column) {
  return Body::by_keys ? score_at<Body>(batch, head, column, row)
                       : score_at<Body>(batch, head, row, column);
}

template <class Body>
struct GradientItems {
  static constexpr int columns = Body::columns;

  const Body& body;

  /// Keys meet the queries of all the heads that share them (GQA).
  WF_DEVICE int heads_of_item() const { return Body::by_keys ? body.heads_per_key.divisor : 1; }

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
  WF_DEVICE bool is_unseen(const RowItem& item, int key) const {
    return is_unseen(item.batch, item.head * heads_of_item(), key);
  }
  WF_DEVICE bool is_unseen(const RowItem& item, ColumnTile tile, int key) const {
    return (tile.first & partly_hidden) != 0 && is_unseen(item.batch, tile.head, key);
  }

  WF_DEVICE int matrix_of(const RowItem& item) const {
    return item.batch * body.row_heads.divisor + item.head;
  }
  WF_DEVICE int matrix_of(const RowItem& item, ColumnTile tile) const {
    return Body::by_keys ? item.batch * body.heads + tile.head
                         : item.batch * body.key_heads + body.heads_per_key.quotient(tile.head);
  }

  // ---- Tiles of the other side, for one head after another

  WF_DEVICE int tile_count() const { return (body.column_count + columns - 1) / columns; }

  WF_DEVICE int state_of(const RowItem& item, int head, int tile) const {
    const int state =
        body.tile_state(crossing<Body>(item.batch, head, item.first / Body::rows, tile))[0];
    // Rows past the end have sums of their own, which nobody reads, but they would add to dq.
    const bool ragged = (tile + 1) * columns > body.column_count ||
                        (Body::adds_dq && item.first + Body::rows > body.row_count);
    return ragged ? minimum<int>(state, partial_tile) : state;
  }

  struct Tiles {
    int head;
    TileWalk<1> walk;
  };
  WF_DEVICE Tiles tiles_of(const RowItem& item) const {
    return {item.head * heads_of_item(), {0, tile_count()}};
  }
  /// For a whole warp. After the last, its `first` is `no_more_tiles`.
  WF_DEVICE ColumnTile next_tile_of(const RowItem& item, Tiles& tiles) const {
    WF_NO_UNROLL while (true) {
      const int next = tiles.walk.template next<columns>(
          [&](int tile) { return state_of(item, tiles.head, tile); });
      if (next >= 0 || tiles.head + 1 == (item.head + 1) * heads_of_item())
        return {tiles.head, next};
      tiles = {tiles.head + 1, {0, tile_count()}};
    }
  }
};

}  // namespace wf
