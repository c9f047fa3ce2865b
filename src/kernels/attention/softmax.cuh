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

template <int MaxOffset>
struct Softmax {
  static WF_DEVICE float hidden() { return extreme<float, false>(); }

  RowVector<float> peak = {extreme<float, false>(), extreme<float, false>()};
  RowVector<float> sum = {};  // of this thread's terms, relative to `peak`

  WF_DEVICE Shift move_peak(const auto& scores, float scale) {
    Shift shift;
    WF_UNROLL for (int row = 0; row < 2; ++row) {
      const float top = scores.reduce_row(row, [](float a, float b) { return fmaxf(a, b); });
      // The peak may lag until terms would pass 2^6. After the first tile, it then rarely moves.
      const float rise = (top - peak[row]) * scale;
      shift.rescale[row] = rise > 6 ? fast_exp2(-rise) : 1;
      peak[row] = rise > 6 ? top : peak[row];
      sum[row] *= shift.rescale[row];

      // Rounding scale × peak saves an instruction for each score, but shows if that is large,
      // or if the result is float32.
      const float base = peak[row] == extreme<float, false>() ? 0 : peak[row];
      shift.huge[row] = fabsf(base * scale) > MaxOffset ? base : 0;
      shift.offset[row] = (shift.huge[row] - base) * scale;
    }
    return shift;
  }

  /// Whether both rows have a peak, and it is not huge. The next tile may then `keep_peak`.
  WF_DEVICE bool has_peak(float scale) const {
    return fmaxf(fabsf(peak[0]), fabsf(peak[1])) * scale <= MaxOffset;
  }
  WF_DEVICE Shift keep_peak(float scale) const {
    return {{1, 1}, {-peak[0] * scale, -peak[1] * scale}};
  }

  /// Turns the scores into terms. With a `Limit`, it counts none and returns false if any thread's
  /// in one row add up to more.
  template <int Limit = 0>
  WF_DEVICE bool add(auto& scores, float scale, const Shift& shift) {
    RowVector<float> more = {-0.0F, -0.0F};
    WF_UNROLL for (const auto cell : scores.cells()) {
      scores[cell] = fast_exp2(fmaf(scores[cell], scale, shift.offset[cell.own_row()]));
      more[cell.own_row()] += scores[cell];
    }
    if (Limit > 0 && vote(fmaxf(more[0], more[1]) > Limit) != 0) return false;
    sum[0] += more[0], sum[1] += more[1];
    return true;
  }

  WF_DEVICE float total(int row) const { return reduce_quad(sum[row], wf::add<float>); }
};

/// Sigmoid attention, or the activation between two layers: the body's `score` does it all.
struct Unnormalized {
  static WF_DEVICE float hidden() { return 0; }
  RowVector<float> peak = {};

  WF_DEVICE Shift move_peak(const auto&, float) { return {{1, 1}}; }
  WF_DEVICE void add(auto&, float, const Shift&) {}
  WF_DEVICE float total(int) const { return 1; }
};

template <class Body>
using WeightingOf = Select<Body::normalizes, Softmax<(Body::pieces > 1 ? 0 : 1024)>, Unnormalized>;

}  // namespace wf
