// The decay between the tokens of a chunk. No factor overflows, however steep it is.
#pragma once

#include "chunk.cuh"

namespace wf {

/// Of those that lie a multiple of `apart` below this one.
WF_DEVICE float sum_of_lanes_below(float value, int apart) {
  const auto below = [](float own, int distance) {
    const float other = shuffle_up(own, distance);
    return lane_index() >= distance ? other : 0;
  };
  float sum = below(value, apart);
  WF_UNROLL for (int distance = apart; distance < warp_size; distance *= 2) sum +=
      below(sum, distance);
  return sum;
}

/// Any two tokens i > j lie in the two halves of one aligned run: 5 and 6 in 4 to 7, with halves of
/// two. A *level* is all the pairs with one length of half. The *base* level has the lower ones
/// too, and the diagonal.
struct Level {
  int half;
  bool is_base = false;

  WF_DEVICE bool exists() const { return half < chunk_length; }
  WF_DEVICE Level next() const { return {maximum(1, 2 * half)}; }
  WF_DEVICE int start_of_run(int i) const { return half == 0 ? i : i & -2 * half; }
  WF_DEVICE bool has(int i, int j) const {
    return static_cast<unsigned>(j - start_of_run(i)) <
           (is_base ? i - start_of_run(i) + 1 : i & half);
  }
};

/// For a head, or for a panel of its key channels. It lies in shared memory.
template <class Body>
struct alignas(16) ChunkDecay {
  /// In base 2. Its exponential is 0, and it keeps the sums small enough to keep their digits.
  static constexpr float reset = -128;
  static constexpr int width = Body::by_channel ? panel_width + 8 : 1;  // padded for the banks

  float sums[chunk_length + 1][width];        // of the tokens before each
  int base_halves[Body::by_channel ? 4 : 1];  // that each warp's channels allow

  /// Brings a panel's terms to L2, well before `add_up`.
  static WF_DEVICE void prefetch(const Body& body, const Span& span, int first_channel) {
    const int row = thread_index() / 2, channel = first_channel + thread_index() % 2 * 32;
    const auto& strides = body.log_decay_strides;
    if (row < span.loaded() && channel < body.key_size)
      prefetch_to_l2(span.row(body.log_decay, strides, row) + channel * strides[3]);
  }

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
    if constexpr (Body::by_channel) write_base_half(own, warp);
    const float before = sum_of_lanes_below(own[count - 1], apart);
    if (first == 0) write(&sums[0][column], 0.0F);
    WF_UNROLL for (int i = 0; i < count; ++i) write(&sums[first + i + 1][column], before + own[i]);
  }

  /// Of the tokens from `first` to before `end`.
  WF_DEVICE float log_over(int first, int end, int column = 0) const {
    return read(&sums[end][column]) - read(&sums[first][column]);
  }
  WF_DEVICE float log_over(int first, int end, Cell<panel_width> cell) const {
    if constexpr (!Body::by_channel) return log_over(first, end);
    return at_column(sums[end], cell) - at_column(sums[first], cell);
  }
  WF_DEVICE float since_start(Cell<panel_width> cell, unsigned warp) const {
    return fast_exp2(log_over(0, cell.row(warp) + 1, cell));
  }
  WF_DEVICE float until_end(Cell<panel_width> cell, unsigned warp) const {
    return fast_exp2(log_over(cell.row(warp) + 1, chunk_length, cell));
  }

  /// A head's, from the token of each column to that of each row. It is zero unless that is at
  /// least `gap` later.
  WF_DEVICE SquareSums between_tokens(unsigned warp, int gap) const {
    return tile_of([&](auto cell) {
      const int i = cell.row(warp), j = cell.column();
      const float factor = Body::decays ? fast_exp2(log_over(j + 1, i + 1)) : 1;
      return j + gap <= i ? factor : 0;
    });
  }

  // A channel's decay must be inside the product. So both tokens are decayed to the middle of their
  // run, and each level takes a product. Above the base, no factor exceeds 1. In it, some pairs lie
  // on one side of the middle, so its runs are only as long as the type has range for.

  WF_DEVICE void write_base_half(const float (&own)[chunk_length / 2], unsigned warp) {
    constexpr float range = is_same<typename Body::Element, bfloat16> ? 60 : 2;
    int longest = 0;
    WF_UNROLL for (int half = 4; half < chunk_length; half *= 2) {
      bool is_steep = false;
      WF_UNROLL for (int first = 0; first < chunk_length / 2; first += half) is_steep |=
          fabsf(own[first + half - 1] - (first > 0 ? own[first - 1] : 0)) > range;
      if (vote(is_steep) == 0) longest = half;
    }
    if (lane_index() == 0) write(base_halves + warp, longest);
  }
  WF_DEVICE Level base() const {
    int half = chunk_length;
    WF_UNROLL for (const int& own : base_halves) half = minimum(half, read(&own));
    return {from_first_lane(half), true};
  }
  /// For each token's channel, where it is the earlier one of a pair.
  WF_DEVICE SquareSums to_middle(Level level, unsigned warp) const {
    return tile_of([&](auto cell) {
      const int end = cell.row(warp) + 1,
                middle = level.start_of_run(end - 1) + maximum(level.half, 1);
      const bool turns = !level.is_base && end > middle;  // it is only ever the later one
      return fast_exp2(log_over(turns ? middle : end, turns ? end : middle, cell));
    });
  }
  /// From those factors to the later token's, or back.
  static WF_DEVICE void swap_sides(SquareSums& factors, Level level) {
    if (!level.is_base) return;
    WF_UNROLL for (float& factor : factors.values) factor = fast_reciprocal(factor);
  }
};

template <class Body>
WF_DEVICE float beta_at(const Body& body, const Span& span, int row) {
  if constexpr (Body::delta)
    return load_one(span.row(body.beta, body.beta_strides, row), row < span.loaded());
  return 1;
}

template <class Body>
WF_DEVICE float scale_of(const Body& body) {
  if constexpr (Body::has_scale) return read(body.scale);
  return body.fixed_scale;
}

}  // namespace wf
