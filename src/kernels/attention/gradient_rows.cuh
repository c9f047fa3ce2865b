// The arithmetic of FlashAttention's backward pass, for a warp's 16 rows. It is the same on every
// GPU.
//
// A block keeps some rows of one side in shared memory and their gradients in registers, while
// tiles of the other side stream past (gradient_items.cuh). Each step makes the scores again, and
// the cotangents dp of their weights p:
//
//   p = exp(score(own . other) - lse)      dp = own_outer . other_outer
//   ds = p (dp - delta) slope              dq or dk += ds . other         dv += p . other_outer
//
// With no softmax, p is the score itself, and ds = dp slope.
//
// With keys as the rows, the scores come out transposed, which is how dk and dv need them, so they
// go from one matmul to the next without leaving the registers. dq needs them the other way round.
// Either it gets a pass of its own, with queries as the rows; or, if the body `adds_dq`, ds goes
// through shared memory to a fifth matmul, which is added to dq atomically. A pass that
// `sums_scores` makes no further matmul, and its slope is by a lookup (score_sums.cuh).
#pragma once

#include "score_sums.cuh"

namespace wf {

template <class Body>
concept GradientBody = ScoresBody<Body> && requires(const Body& body, typename Body::At at) {
  needs(body.score(at, nullptr), body.partial_score(at, nullptr), body.slope(at, nullptr),
        body.partial_slope(at, nullptr), body.visible(at), body.own, body.own_outer, body.other,
        body.other_outer, body.statistics, body.rows, body.columns, body.inner_steps,
        body.outer_steps, body.by_keys, body.makes_inner, body.makes_dv, body.adds_dq,
        body.sums_scores, body.has_score, body.defers_dq);
};

template <class Body>
struct GradientRows {
  using Mma = MmaOf<Body>;
  using Own = OwnTile<Body>;
  using Other = OtherTile<Body>;
  using Element = typename Body::Element;
  using One = PerElement<float, 1>;
  static constexpr bool makes_ds = Body::makes_inner || Body::sums_scores;
  static constexpr int columns = Body::columns;
  static constexpr int inner_width = (Body::inner_steps + 1) / 2 * 32;
  static constexpr int outer_width = (Body::outer_steps + 1) / 2 * 32;

  using Scores = Accumulator<columns>;
  using Operand = RegisterOperand<Element, columns>;
  using DsTile = SharedTile<Element, Body::rows, columns>;

  const Body& body;
  unsigned warp;  // among those that compute

  // Of the current item, and of this thread's two rows.
  RowItem item;
  RowVector<int> positions;
  RowVector<float[3]> row_statistics;

  TradedMask<columns, Body::by_keys> kept;  // by dropout, of the current tile

  WF_DEVICE void begin(const Own& own) {
    WF_UNROLL for (int r = 0; r < 2; ++r) {  // a row past the end pretends to be the last
      positions[r] = minimum(item.first + row_of(warp, r), body.row_count - 1);
      if constexpr (!Body::by_keys) {
        WF_UNROLL for (int which = 0; which < 3; ++which) {
          row_statistics[r][which] = own.statistic(row_of(warp, r), Statistic{which});
        }
      }
    }
  }

  // ---- Matmuls

  /// The scores, of the inner arrays, or their weights' cotangents dp, of the outer ones.
  WF_DEVICE void start_scores(Scores& scores, auto own, auto other) const {
    Mma::multiply_rows(scores, own, warp, other);
    Mma::commit();
  }

  template <int Width>
  WF_DEVICE void start_gradient(Accumulator<Width>& gradient, Operand& left, auto other,
                                bool accumulate) const {
    Mma::multiply(gradient, left, transposed(other).template slice<Width>(0), accumulate);
    Mma::commit();
  }

  // ---- From scores to their cotangents

  /// Of a score's query.
  WF_DEVICE float statistic(const Other& other, Cell<columns> cell, Statistic which) const {
    if constexpr (Body::by_keys) return other.statistic(cell, which);
    return row_statistics[cell.own_row()][static_cast<int>(which)];
  }

  /// In a `Partial` tile, a column past the end pretends to be the last.
  template <bool Partial>
  WF_DEVICE typename Body::At point(ColumnTile tile, Cell<columns> cell) const {
    const int column = tile.first / 4 + cell.column();
    return crossing<Body>(item.batch, tile.head, positions[cell.own_row()],
                          Partial ? minimum(column, body.column_count - 1) : column);
  }

  WF_DEVICE void draw(ColumnTile tile) {
    if constexpr (Body::drops) {
      const Dropout<Body> dropout{body};
      kept.fill([&](int r, int column) {
        column += tile.first / 4;
        return Body::by_keys ? dropout.kept_keys(item.batch, tile.head, column,
                                                 item.first + 16 * warp + 8 * r)
                             : dropout.kept_keys(item.batch, tile.head, positions[r], column);
      });
    }
  }

  /// A weight or its cotangent, after the body's factor. Dropout's is left to the caller.
  WF_DEVICE float weighed(const typename Body::At& at, Cell<columns> cell, float value) const {
    const One whole{value};
    if constexpr (Body::drops) return kept.has(cell) ? value : 0;
    return body.weight(at, &whole)[0];
  }

  /// Waits for the scores, and leaves p slope in their place, and dv's operand. In a `Partial`
  /// tile, nothing that is hidden may get through, not even NaN, and queries may have shifts. It
  /// then returns what is visible.
  template <bool Partial>
  WF_DEVICE CellMask<columns> find_weights(ColumnTile tile, const Other& other, Scores& scores,
                                           Operand& weights) const {
    const auto at = [&](Cell<columns> cell) { return point<Partial>(tile, cell); };
    CellMask<columns> visible;
    if constexpr (Partial) {
      WF_UNROLL for (const auto cell : scores.cells()) {
        if (body.visible(at(cell))[0] & (tile.first / 4 + cell.column() < body.column_count))
          visible.set(cell);
      }
      WF_UNROLL for (int r = 0; Body::adds_dq && r < 2; ++r) {
        visible.keep_row_if(r, item.first + row_of(warp, r) < body.row_count);
      }
    }

    Mma::template wait<makes_ds ? 1 : 0>(scores);
    // Shifts come with a bound, for statistics that were made from a log-sum-exp alone. Unless a
    // score function must go first, they get a loop of their own, which most tiles skip.
    constexpr bool shifts_late = Partial && Body::has_score;
    if (Body::normalizes && Partial && !shifts_late && from_first_lane(tile.has_shifts)) {
      WF_UNROLL for (const auto cell : scores.cells()) {
        scores[cell] = min_nan(scores[cell] - statistic(other, cell, Statistic::shift),
                               statistic(other, cell, Statistic::offset) * body.inverse_scale);
      }
    }
    WF_UNROLL for (const auto pair : scores.pairs()) {
      float sides[2];
      WF_UNROLL for (const auto cell : scores.both(pair)) {
        const One raw{scores[cell]};
        const float score =
            (Partial ? body.partial_score(at(cell), &raw) : body.score(at(cell), &raw))[0];
        const float slope =
            (Partial ? body.partial_slope(at(cell), &raw) : body.slope(at(cell), &raw))[0];
        const float gap = shifts_late ? score - statistic(other, cell, Statistic::shift) : score;
        const float exponent = fmaf(gap, body.scale, -statistic(other, cell, Statistic::offset));
        const float p = fast_exp2(shifts_late ? min_nan(exponent, 0) : exponent);
        scores[cell] = Body::normalizes ? p * slope : slope;
        const float dropped = weighed(at(cell), cell, Body::normalizes ? p : score);
        sides[cell.side()] = !Partial || visible.has(cell) ? dropped : 0;
      }
      if constexpr (Body::makes_dv) weights.set(pair, sides[0], sides[1]);
    }
    return visible;
  }

  /// Waits for dp, and leaves the operand of dq and dk.
  template <bool Partial>
  WF_DEVICE void find_ds(ColumnTile tile, const Other& other, const CellMask<columns>& visible,
                         Scores& scores, Scores& dp, Operand& ds) const {
    Mma::wait(dp);
    const float factor = Body::drops ? dropout_factor(body) : 1;
    WF_UNROLL for (const auto pair : scores.pairs()) {
      float sides[2];
      WF_UNROLL for (const auto cell : scores.both(pair)) {
        const float dropped = weighed(point<Partial>(tile, cell), cell, dp[cell]);
        const float delta = Body::normalizes ? statistic(other, cell, Statistic::delta) : 0;
        const float term =
            scores[cell] * (Body::drops ? fmaf(dropped, factor, -delta) : dropped - delta);
        sides[cell.side()] = !Partial || visible.has(cell) ? term : 0;
        if constexpr (Body::sums_scores) scores[cell] = sides[cell.side()];
      }
      ds.set(pair, sides[0], sides[1]);
    }
  }

  // ---- dq, atomically

  WF_DEVICE void write_ds(DsTile& to, Operand& ds) const {
    store_operand<Body::warp_specialized>(to, warp, ds);
  }

  /// The warps go down a tile's queries, and then across its panels. wgmma starts on a panel, so
  /// in a tile of 64 by 64 its second warpgroup repeats the first.
  static constexpr int dq_down = columns / 16, dq_across = Own::Inner::panels * panel_width;
  static constexpr int dq_share = dq_across * columns / Body::rows;
  static constexpr bool repeats_dq = Body::warp_specialized && dq_share < 64;
  static constexpr int dq_width = repeats_dq ? 64 : dq_share;
  WF_DEVICE unsigned dq_row() const { return warp % dq_down * 16; }
  WF_DEVICE unsigned dq_column() const {
    return dq_width < dq_across ? warp / dq_down * dq_width : 0;
  }
  /// Those of the warp's that are not padding.
  WF_DEVICE int dq_columns() const {
    return inner_width == dq_across ? dq_width : minimum<int>(dq_width, inner_width - dq_column());
  }

  WF_DEVICE void start_dq(Accumulator<dq_width>& dq, const DsTile& ds, const Own& own) const {
    const unsigned row = Body::warp_specialized ? dq_row() / 64 * 64 : dq_row();
    Mma::fence();
    Mma::multiply(dq, transposed(ds.address()).template slice<64>(row),
                  transposed(own.inner.address()).template slice<dq_width>(dq_column()));
    Mma::commit();
  }

  /// The sums lie in blocks of 8 by 8, so that a warp adds to 256 bytes in a row. This is its
  /// first.
  WF_DEVICE float* dq_sums(ColumnTile tile) const {
    const long long query = tile.first / 4 + dq_row();
    return sums_of(body, item.batch, tile.head) + query * inner_width + 8 * dq_column();
  }

  WF_DEVICE void add_dq(ColumnTile tile, const Accumulator<dq_width>& dq) const {
    if ((repeats_dq && warp >= 4) || tile.first / 4 >= body.column_count) return;
    float* sums = dq_sums(tile) + 2 * lane_index();
    // Before Hopper an atomic adds one float. So the lanes of two rows trade halves of their pairs,
    // and each instruction still fills the sectors that it touches.
    const bool odd = !Body::warp_specialized && lane_index() / 4 % 2 != 0;
    if (odd) sums -= 7;
    WF_UNROLL for (const auto pair : dq.pairs()) {
      if (8 * pair.block() >= dq_columns()) continue;
      float* to = sums + pair.own_row() * 8 * inner_width + pair.block() * 64;
      const float left = dq[pair], right = dq[pair.right()];
      if constexpr (Body::warp_specialized) {
        atomic_add_pair(to, left, right);
      } else {
        const float traded = shuffle_xor(odd ? +left : +right, 4);
        atomic_add(to, odd ? +traded : +left), atomic_add(to + 8, odd ? +right : +traded);
      }
    }
  }

  // ---- Results

  WF_DEVICE void store(const auto& gradient, float factor, Element* to,
                       const long long (&strides)[4], int size) const {
    WF_UNROLL for (int r = 0; r < 2; ++r) {
      const int row = item.first + row_of(warp, r);
      gradient.store_row(r,
                         to + item.batch * strides[1] + row * strides[2] + item.head * strides[3],
                         row < body.row_count ? size : 0, [&](float sum) { return sum * factor; });
    }
  }
  WF_DEVICE void store(const auto& d_inner, const auto& dv) const {
    if constexpr (Body::makes_inner) {
      store(d_inner, body.natural_scale, body.out, body.out_strides, body.out_size);
    }
    if constexpr (Body::makes_dv)
      store(dv, Body::drops ? dropout_factor(body) : 1, body.dv, body.dv_strides, body.dv_size);
  }
};

}  // namespace wf
