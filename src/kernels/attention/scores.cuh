// What attention's forward and backward kernels share: tiles of scores, and the rows around them.
#pragma once

#include "copy_loader.cuh"
#include "mma_sync.cuh"
#include "pipeline.cuh"
#include "reductions.cuh"

namespace wf {

/// A body has the user's functions: `score` for tiles that are wholly visible, `visible` and
/// `partial_score` for the others, and `weight`.
template <class Body>
concept ScoresBody = PackedBody<Body> && requires(const Body& body, typename Body::At at) {
  needs(body.weight(at, nullptr), body.tile_state(at), body.key_is_seen(at), body.hides_keys,
        body.scale, body.natural_scale, body.items, body.blocks, body.order, body.shares_items,
        body.taken, body.heads, body.key_heads, body.heads_per_key, body.out, body.out_strides,
        body.warp_specialized, body.normalizes, body.drops, body.has_factor);
};

/// What the body's `tile_state` says.
enum : int { empty_tile, partial_tile, full_tile };

/// What a producer says of a tile.
enum : int { partly_hidden = 1, ends_item = 2 };

template <class Body>
WF_DEVICE typename Body::At score_at(int batch, int head, int query, int key, Mask mask = 1) {
  return {{batch, head, query, key}, mask};
}

template <class Body>
struct Dropout {
  const Body& body;
  // Once for a tile, since the branches in these would keep its calls of Philox apart.
  const long long seed = body.seed(score_at<Body>(0, 0, 0, 0))[0];
  const unsigned threshold = body.threshold(score_at<Body>(0, 0, 0, 0))[0];

  /// For eight keys from a multiple of eight, from one call: a bit for each weight that stays.
  WF_DEVICE unsigned kept_keys(int batch, int head, int query, unsigned first) const {
    const long long stream = body.stream(score_at<Body>(batch, head, query, 0))[0];
    const auto [words] = random_block<true>(seed, stream, first / 8, dropout_rounds);
    unsigned kept = 0;
    WF_UNROLL for (int i = 7; i >= 0; --i) {
      // The lower words carry if the 16 bits that were drawn reach the threshold.
      const unsigned drawn = i % 2 == 0 ? words[i / 2] << 16 : words[i / 2];
      const unsigned long long upper = static_cast<unsigned long long>(kept) << 32;
      kept = ((upper | drawn) + (upper | -(threshold << 16))) >> 32;
      kept = opaque(kept);  // or the compiler masks it each time
    }
    return kept | (threshold == 0 ? 0xffU : 0);
  }
};

/// What the weights that dropout keeps are multiplied by. It is the same for all, so their sums can
/// take it. Where none is kept it would be infinite, and is zero.
template <class Body>
WF_DEVICE float dropout_factor(const Body& body) {
  const PerElement<float, Body::pack_size> one{1};
  const float factor = body.weight(score_at<Body>(0, 0, 0, 0), &one)[0];
  return factor == extreme<float, true>() ? 0 : factor;
}

constexpr int no_more_tiles = -1;  // in place of a position and flags

/// Goes through a run of tiles, upwards (1) or downwards (-1), past the empty ones. A warp's lanes
/// judge 32 at a time.
template <int Step>
struct TileWalk {
  int first, end;  // the first of those that were last judged, and one past the run
  unsigned left = 0, partial = 0;

  WF_DEVICE TileWalk(int begin, int end) : first(begin - Step * warp_size), end(end) {}

  /// 4 × the next one's first line + its flag, for tiles of so many `Lines`; or `no_more_tiles`.
  template <int Lines>
  WF_DEVICE int next(auto state_of) {
    WF_NO_UNROLL while (left == 0) {
      first += Step * warp_size;
      if (Step * first >= Step * end) return no_more_tiles;
      const int own = first + Step * static_cast<int>(lane_index());
      const int state = Step * own < Step * end ? state_of(own) : empty_tile;
      partial = vote(state == partial_tile), left = vote(state != empty_tile);
    }
    const int which = count_bits(~left & (left - 1));
    left &= left - 1;
    return 4 * Lines * (first + Step * which) + (has_bit(partial, which) ? partly_hidden : 0);
  }
};

/// The keys of a tile that no query sees, which TMA loads as zeros. Lane i knows of the ith eight.
template <int Rows>
struct UnseenKeys {
  unsigned eight = 0;

  WF_DEVICE void find(int first, auto is_unseen) {
    const int lane = lane_index();
    WF_NO_UNROLL for (int row = 0; row < Rows; row += warp_size) {
      const unsigned found = vote(row + lane < Rows && is_unseen(first + row + lane));
      if (lane / 4 == row / warp_size) eight = found >> lane % 4 * 8 & 0xffU;
    }
  }
  WF_DEVICE bool any() const { return vote(eight != 0) != 0; }

  /// A warp issues its copies one by one, so eight keys that are alike go as one.
  WF_DEVICE void load(auto& tile, const TmaTiled& by_ones, const TmaTiled& by_eights, int first,
                      int matrix, Barrier* landed) const {
    const int row = 8 * lane_index();
    if (eight != 0 && eight != 0xffU) {
      WF_NO_UNROLL for (int i = 0; i < 8; ++i) {
        TmaLoader::load(tile, row + i, by_ones, has_bit(eight, i) ? -1 : first + row + i, matrix,
                        landed);
      }
    } else if (row < Rows) {
      TmaLoader::load(tile, row, by_eights, eight != 0 ? -8 : first + row, matrix, landed);
    }
  }
};

}  // namespace wf
