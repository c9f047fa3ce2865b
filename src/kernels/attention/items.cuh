// Attention's work, cut into items: which queries each has, which tiles of keys they can see, and
// where those lie.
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

// A row of float32 comes as three rows of pieces, side by side.
template <class Body>
using QueriesOf =
    SharedTile<typename Body::Element, Body::tile_rows, Body::pieces * 16 * Body::head_steps>;
template <class Body, class T = typename Body::Element>
using KeysOf = SharedTile<T, Body::tile_keys, Body::pieces * 16 * Body::head_steps>;
template <class Body, class T = typename Body::Weight>
using ValuesOf =
    SharedTile<T, Body::tile_keys, (Body::has_follower ? 2 : Body::pieces) * Body::value_columns>;
template <class Body>
using WeightPiece = RegisterOperand<typename Body::Weight, Body::tile_keys>;
template <class Body>
using WeightsOf = WeightPiece<Body>[Body::pieces];

/// A whole warp asks each of its questions.
template <class Body>
struct Items {
  static constexpr int keys = Body::tile_keys;

  const Body& body;
  const int lane = lane_index();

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

  // ---- Tiles of keys

  WF_DEVICE int tile_count(const Item& item) const { return (item.length + keys - 1) / keys; }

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

  /// The item's part of the tiles. The nearest keys come first, since they tend to hold the largest
  /// score.
  WF_DEVICE TileWalk<-1> tiles_of(const Item& item) const {
    const int share = body.parts.quotient(tile_count(item) + body.parts.divisor - 1);
    const int begin = item.part * share, end = minimum(begin + share, tile_count(item));
    return {end - 1, begin - 1};
  }
  WF_DEVICE int next_tile_of(const Item& item, TileWalk<-1>& tiles) const {
    return tiles.next<keys>([&](int tile) { return state_of(item, tile); });
  }

  // ---- Rows in memory

  struct Row {
    int y, matrix;
  };

  /// Packed queries are a matrix for each token, whose rows are its heads.
  WF_DEVICE Row find_query(const Item& item, int row) const {
    if constexpr (!Body::packed) return {item.token + row, item.batch * body.heads + item.head};
    return {item.head + body.group.remainder(row),
            (Body::paged ? 0 : item.batch * body.tokens) + item.token + body.group.quotient(row)};
  }

  /// Negative if the table's entry is out of range.
  WF_DEVICE int page_of(const Item& item, int key) const {
    return body.page(score_at<Body>(item.batch, 0, 0, body.slots.quotient(key)))[0];
  }

  /// Of a key, and of its value. One that is not `wanted` is at row `nowhere`.
  WF_DEVICE Row find_key(const Item& item, int key, bool wanted = true, int nowhere = -1) const {
    int outer = item.batch;
    if constexpr (Body::paged) {
      outer = wanted ? maximum(page_of(item, key), 0) : 0;
      key = body.slots.remainder(key);
    }
    return {wanted ? key : nowhere,
            outer * body.key_heads + body.heads_per_key.quotient(item.head)};
  }

  WF_DEVICE bool has_bad_page(const Item& item, int first) const {
    bool bad = false;
    WF_NO_UNROLL for (int row = lane * body.box_rows; row < keys;
                      row += warp_size * body.box_rows) {
      bad |= first + row < item.length && page_of(item, first + row) < 0;
    }
    return vote(bad) != 0;
  }

  /// A value that no query sees may be NaN, which a weight of zero would not stop.
  WF_DEVICE bool is_seen(const Item& item, int key) const {
    return key < item.length && body.key_is_seen(score_at<Body>(item.batch, item.head, 0, key))[0];
  }
};

}  // namespace wf
