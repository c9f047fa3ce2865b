// The decay between the tokens of a chunk. Every factor is the exponential of a sum of log decays,
// so none exceeds 1, however steep they are.
#pragma once

#include "chunk.cuh"

namespace wf {

/// Any two tokens i > j lie in the two halves of one aligned run: 5 and 6 in 4 to 7, with halves of
/// two. A *level* is all the pairs with one length of half. That of length 0 is the diagonal.
struct Level {
  int half;

  WF_DEVICE Level next() const { return {maximum(1, 2 * half)}; }
  WF_DEVICE int start_of_run(int i) const { return half == 0 ? i : i & -2 * half; }
  WF_DEVICE bool has(int i, int j) const {
    return static_cast<unsigned>(j - start_of_run(i)) < (half == 0 ? 1 : i & half);
  }
};

/// For a head, or for a panel of its key channels. It lies in shared memory.
template <class Body>
struct alignas(16) ChunkDecay {
  /// In base 2. Its exponential is 0, and it keeps the sums small enough to keep their digits.
  static constexpr float reset = -128;
  static constexpr int width = Body::by_channel ? panel_width + 8 : 1;  // padded for the banks

  float sums[chunk_length + 1][width];  // of the tokens before each

  /// For all 128 threads, and a barrier must follow.
  WF_DEVICE void add_up(const Body& body, const Span& span, unsigned warp, int first_channel) {
    // Lanes that lie `apart` take the next so many tokens of a channel.
    constexpr int apart = Body::by_channel ? 16 : 1, count = chunk_length * apart / warp_size;
    if (!Body::by_channel && warp != 0) return;
    const int first = lane_index() / apart * count, column = apart * warp + lane_index() % apart;
    float own[count] = {};
    if constexpr (Body::decays) {
      const auto& strides = body.log_decay_strides;
      const int channel = Body::by_channel ? first_channel + column : 0;
      const auto* from = span.row(body.log_decay, strides, first) + channel * strides[3];
      const int tokens = channel < body.key_size ? span.loaded() - first : 0;
      WF_UNROLL for (int i = 0; i < count; ++i, from = opaque(from + strides[2])) {
        const float term = load_one(from, i < tokens);
        own[i] = (i > 0 ? own[i - 1] : 0) + max_nan(term * 1.44269504F, reset);
      }
    }
    const auto below = [](float value, int distance) {
      const auto other = bit_cast<float>(shuffle_up(bit_cast<unsigned>(value), distance));
      return lane_index() >= distance ? other : 0;
    };
    float before = below(own[count - 1], apart);
    WF_UNROLL for (int step = apart; step < warp_size; step *= 2) before += below(before, step);
    if (first == 0) write(&sums[0][column], 0.0F);
    WF_UNROLL for (int i = 0; i < count; ++i) write(&sums[first + i + 1][column], before + own[i]);
  }

  /// Over the tokens from `first` to before `end`, in the cell's column.
  WF_DEVICE float over(int first, int end, Cell<panel_width> cell) const {
    if constexpr (Body::by_channel) {
      return fast_exp2(at_column(sums[end], cell) - at_column(sums[first], cell));
    } else {
      return fast_exp2(log_over(first, end, 0));
    }
  }
  WF_DEVICE float log_over(int first, int end, int column) const {
    return read(&sums[end][column]) - read(&sums[first][column]);
  }
  WF_DEVICE float since_start(Cell<panel_width> cell, unsigned warp) const {
    return over(0, cell.row(warp) + 1, cell);
  }
  WF_DEVICE float until_end(Cell<panel_width> cell, unsigned warp) const {
    return over(cell.row(warp) + 1, chunk_length, cell);
  }

  // The decay between two tokens is in three factors: one for each token's channel, and one for the
  // pair. That of a head needs only the last, and has one level for all pairs. That of a channel
  // must be inside the product, so both tokens are decayed to the middle of their run.

  static constexpr int levels = Body::by_channel ? 7 : 1;

  WF_DEVICE SquareSums token_factors(Level level, unsigned warp) const {
    return tile_of([&](auto cell) {
      const int row = cell.row(warp);
      const int middle = level.start_of_run(row) + maximum(level.half, 1);
      return Body::by_channel ? over(minimum(row + 1, middle), maximum(row + 1, middle), cell) : 1;
    });
  }
  /// Zero unless the pair is of this level.
  WF_DEVICE float for_pair(float value, Level level, Cell<panel_width> cell, unsigned warp) const {
    const int i = cell.row(warp), j = cell.column();
    if constexpr (Body::by_channel) {
      return level.has(i, j) ? value : 0;
    } else {
      const float decayed = Body::decays ? value * over(j + 1, i + 1, cell) : value;
      return j <= i ? decayed : 0;
    }
  }
};

/// Of a thread's two rows.
template <class Body>
WF_DEVICE void read_beta(RowVector<float>& beta, const Body& body, const Span& span, unsigned warp) {
  WF_UNROLL for (int r = 0; r < 2; ++r) {
    const int row = row_of(warp, r);
    if constexpr (Body::delta) beta[r] = load_one(span.row(body.beta, body.beta_strides, row), row < span.loaded());
  }
}

template <class Body>
WF_DEVICE float scale_of(const Body& body) {
  if constexpr (Body::has_scale) return read(body.scale);
  return body.fixed_scale;
}

}  // namespace wf
