// FlashAttention's online softmax, of a thread's two rows of scores.
#pragma once

#include "scores.cuh"

namespace wf {

struct Softmax {
  RowVector<float> peak = {extreme<float, false>(), extreme<float, false>()};
  RowVector<float> sum = {};  // of this thread's terms, relative to `peak`

  /// Turns scores into terms, 2^(scale (score - peak)). `rescale` is then what the earlier terms
  /// must be multiplied by.
  WF_DEVICE void add(auto& scores, float scale, RowVector<float>& rescale) {
    RowVector<float> offset, huge;
    WF_UNROLL for (int row = 0; row < 2; ++row) {
      const float top = scores.reduce_row(row, [](float a, float b) { return fmaxf(a, b); });
      // The peak may lag until terms would pass 2^6. After the first tile, it then rarely moves.
      const float rise = (top - peak[row]) * scale;
      rescale[row] = rise > 6 ? fast_exp2(-rise) : 1;
      peak[row] = rise > 6 ? top : peak[row];
      sum[row] *= rescale[row];

      // Rounding scale × peak saves an instruction for each score, but shows if that is large.
      const float base = peak[row] == extreme<float, false>() ? 0 : peak[row];
      huge[row] = fabsf(base * scale) > 1024 ? base : 0;
      offset[row] = (huge[row] - base) * scale;
    }
    if (vote(huge[0] != 0 || huge[1] != 0) != 0) {
      WF_UNROLL for (const auto cell : scores.cells()) scores[cell] -= huge[cell.own_row()];
    }
    WF_UNROLL for (const auto cell : scores.cells()) {
      scores[cell] = fast_exp2(fmaf(scores[cell], scale, offset[cell.own_row()]));
      sum[cell.own_row()] += scores[cell];
    }
  }

  WF_DEVICE float total(int row) const { return reduce_quad(sum[row], wf::add<float>); }
};

}  // namespace wf
