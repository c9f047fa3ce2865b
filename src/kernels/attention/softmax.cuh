// How a thread's two rows of scores become weights: by FlashAttention's online softmax, or as they
// are.
#pragma once

#include "scores.cuh"

namespace wf {

/// How a tile's scores become terms, 2^(scale (score - peak)).
struct Shift {
  RowVector<float> rescale;  // what the earlier terms must be multiplied by
  RowVector<float> offset;
  RowVector<float> huge;  // to subtract from the scores first, which is rare in 16 bits

  WF_DEVICE bool rescales() const { return rescale[0] != 1 || rescale[1] != 1; }
  WF_DEVICE bool is_huge() const { return huge[0] != 0 || huge[1] != 0; }
  WF_DEVICE void subtract_huge(auto& scores) const {
    WF_UNROLL for (const auto cell : scores.cells()) scores[cell] -= huge[cell.own_row()];
  }
};

template <class Body>
struct Softmax {
  // The peak may lag, so that after the first tile it rarely moves. Terms then pass 1: up to 2^lag,
  // or `most_guessed` in a tile whose peak was not sought. float16 has room for little of that, and
  // for none beside a factor.
  static constexpr bool is_narrow = is_same<typename Body::Weight, float16>;
  static constexpr int lag = is_narrow && Body::has_factor ? 0 : 6;
  static constexpr int most_guessed = is_narrow ? 1 << 8 : 1 << 24;
  // Rounding scale × peak saves an instruction for each score, but shows past this.
  static constexpr int max_offset = Body::pieces > 1 ? 0 : 1024;
  static constexpr bool may_guess = lag > 0 && max_offset > 0;

  static WF_DEVICE float hidden() { return extreme<float, false>(); }

  RowVector<float> peak = {extreme<float, false>(), extreme<float, false>()};
  RowVector<float> sum = {};  // of this thread's terms, relative to `peak`

  WF_DEVICE Shift move_peak(const auto& scores, float scale) {
    Shift shift;
    WF_UNROLL for (int row = 0; row < 2; ++row) {
      const float top = scores.reduce_row(row, [](float a, float b) { return fmaxf(a, b); });
      const float rise = (top - peak[row]) * scale;
      shift.rescale[row] = rise > lag ? fast_exp2(-rise) : 1;
      peak[row] = rise > lag ? top : peak[row];
      sum[row] *= shift.rescale[row];

      const float base = peak[row] == extreme<float, false>() ? 0 : peak[row];
      shift.huge[row] = fabsf(base * scale) > max_offset ? base : 0;
      shift.offset[row] = (shift.huge[row] - base) * scale;
    }
    return shift;
  }

  /// Whether both rows have a peak, and it is not huge. The next tile may then `keep_peak`.
  WF_DEVICE bool has_peak(float scale) const {
    return fmaxf(fabsf(peak[0]), fabsf(peak[1])) * scale <= max_offset;
  }
  WF_DEVICE Shift keep_peak(float scale) const {
    return {{1, 1}, {-peak[0] * scale, -peak[1] * scale}};
  }

  /// Turns the scores into terms. If the peak is `Guessed`, they may be too large. It then counts
  /// none, and returns false.
  template <bool Guessed = false>
  WF_DEVICE bool add(auto& scores, float scale, const Shift& shift) {
    RowVector<float> more = {-0.0F, -0.0F};
    WF_UNROLL for (const auto cell : scores.cells()) {
      scores[cell] = fast_exp2(fmaf(scores[cell], scale, shift.offset[cell.own_row()]));
      more[cell.own_row()] += scores[cell];
    }
    if (Guessed && vote(fmaxf(more[0], more[1]) > most_guessed) != 0) return false;
    sum[0] += more[0], sum[1] += more[1];
    return true;
  }

  WF_DEVICE float total(int row) const { return reduce_quad(sum[row], wf::add<float>); }
};

/// Sigmoid attention, or the activation between two layers: the body's `score` does it all.
struct Unnormalized {
  static constexpr bool may_guess = false;
  static WF_DEVICE float hidden() { return 0; }
  RowVector<float> peak = {};

  WF_DEVICE Shift move_peak(const auto&, float) { return {{1, 1}}; }
  WF_DEVICE void add(auto&, float, const Shift&) {}
  WF_DEVICE float total(int) const { return 1; }
};

template <class Body>
using WeightingOf = Select<Body::normalizes, Softmax<Body>, Unnormalized>;

}  // namespace wf
