// The skeleton of FlashAttention's backward pass, with persistent, warp-specialised blocks.
//
// A block keeps 128 rows of one side in shared memory and their gradients in registers, while tiles
// of the other side stream past (gradient_producer.cuh). Each step makes the scores again, and the
// cotangents dp of their weights p:
//
//   p = exp(score(own . other) - lse)      dp = own_outer . other_outer
//   ds = p (dp - delta) slope              dq or dk += ds . other         dv += p . other_outer
//
// With keys as the rows, the scores come out transposed, which is how dk and dv need them, so they
// go from one matmul to the next without leaving the registers. dq needs them the other way round.
// Either it gets a pass of its own, with queries as the rows; or, if the body `adds_dq`, ds goes
// through shared memory to a fifth matmul, which is added to dq atomically. A pass that
// `sums_scores` makes no further matmul, and its slope is by a lookup (score_sums.cuh).
//
// The two warpgroups drift apart, and one's arithmetic runs while the other has the tensor cores.
#pragma once

#include "score_sums.cuh"

namespace wf {

template <class Body>
concept GradientBody = ScoresBody<Body> && requires(const Body& body, typename Body::At at) {
  needs(body.score(at, nullptr), body.partial_score(at, nullptr), body.slope(at, nullptr),
        body.partial_slope(at, nullptr), body.visible(at), body.own, body.own_outer, body.other,
        body.other_outer, body.statistics, body.rows, body.columns, body.inner_steps,
        body.outer_steps, body.by_keys, body.makes_inner, body.makes_dv, body.adds_dq,
        body.sums_scores, body.has_score);
};

template <class Body>
struct GradientConsumer {
  using Shared = GradientShared<Body>;
  using Own = typename Shared::Own;
  using Element = typename Body::Element;
  using One = PerElement<float, 1>;
  static constexpr bool makes_ds = Body::makes_inner || Body::sums_scores;
  static constexpr int columns = Body::columns;
  static constexpr int inner_width = Own::Inner::panels * panel_width;
  static constexpr int outer_width = Own::Outer::panels * panel_width;

  using Scores = Accumulator<columns>;
  using Operand = RegisterOperand<Element, columns>;
  using DsTile = SharedTile<Element, Body::rows, columns>;
  static_assert(!Body::adds_dq || Body::exchange_bytes == 2 * sizeof(DsTile));

  const Body& body;
  Shared& shared;
  const unsigned warp;  // among the consumers
  Cursor<Body::own_depth> next_item;
  Cursor<Body::depth> next_tile;
  Cursor<2> next_ds;

  // Of the current item, and of this thread's two rows.
  RowItem item;
  RowVector<int> positions;
  RowVector<float[3]> row_statistics;

  /// Returns false when there are no more.
  WF_DEVICE bool begin_item() {
    shared.own_ring.wait_until_full(next_item);
    item = read(shared.items + next_item.slot);
    if (from_first_lane(item.first) < 0) return false;
    WF_UNROLL for (int r = 0; r < 2; ++r) {  // a row past the end pretends to be the last
      positions[r] = minimum(item.first + row_of(warp, r), body.row_count - 1);
      if constexpr (!Body::by_keys) {
        WF_UNROLL for (int which = 0; which < 3; ++which) {
          row_statistics[r][which] = own().statistic(row_of(warp, r), Statistic{which});
        }
      }
    }
    return true;
  }

  WF_DEVICE auto& own() const { return shared.own[next_item.slot]; }
  WF_DEVICE auto& other() const { return shared.other[next_tile.slot]; }

  // ---- Matmuls

  WF_DEVICE void start_scores(Scores& scores, auto own, auto other) const {
    Mma::multiply_rows(scores, own.after_rows(warp / 4 * 64), other);
    Mma::commit();
  }

  WF_DEVICE void start_gradient(auto& gradient, Operand& left, auto other, bool accumulate) const {
    Mma::multiply(gradient, left, transposed(other), accumulate);
    Mma::commit();
  }

  // ---- From scores to their cotangents

  /// Of a score's query.
  WF_DEVICE float statistic(Cell<columns> cell, Statistic which) const {
    if constexpr (Body::by_keys) return other().statistic(cell, which);
    return row_statistics[cell.own_row()][static_cast<int>(which)];
  }

  /// Waits for the two matmuls, and leaves the operands of the next two. In a `Partial` tile,
  /// nothing that is hidden may get through, not even NaN, and queries may have shifts.
  template <bool Partial>
  WF_DEVICE void differentiate(ColumnTile tile, Scores& scores, Scores& dp, Operand& weights,
                               Operand& ds) const {
    const auto column = [&](Cell<columns> cell) { return tile.first / 4 + cell.column(); };
    const auto at = [&](Cell<columns> cell) {
      return crossing<Body>(item.batch, tile.head, positions[cell.own_row()],
                            Partial ? minimum(column(cell), body.column_count - 1) : column(cell));
    };
    CellMask<columns> visible;
    if constexpr (Partial) {
      WF_UNROLL for (const auto cell : scores.cells()) {
        if (body.visible(at(cell))[0] & (column(cell) < body.column_count)) visible.set(cell);
      }
      WF_UNROLL for (int r = 0; Body::adds_dq && r < 2; ++r) {
        visible.keep_row_if(r, item.first + row_of(warp, r) < body.row_count);
      }
    }
    const auto shown = [&](auto cell, float x) { return !Partial || visible.has(cell) ? x : 0; };
    const auto dropped = [&](Cell<columns> cell, One x) { return body.weight(at(cell), &x)[0]; };

    Mma::wait<makes_ds ? 1 : 0>(scores);
    // Shifts come with a bound, for statistics that were made from a log-sum-exp alone. Unless a
    // score function must go first, they get a loop of their own, which most tiles skip.
    constexpr bool shifts_late = Partial && Body::has_score;
    if (Partial && !shifts_late && from_first_lane(tile.has_shifts)) {
      WF_UNROLL for (const auto cell : scores.cells()) {
        scores[cell] = min_nan(scores[cell] - statistic(cell, Statistic::shift),
                               statistic(cell, Statistic::offset) * body.inverse_scale);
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
        const float gap = shifts_late ? score - statistic(cell, Statistic::shift) : score;
        const float exponent = fmaf(gap, body.scale, -statistic(cell, Statistic::offset));
        const float p = fast_exp2(shifts_late ? min_nan(exponent, 0) : exponent);
        scores[cell] = p * slope;
        sides[cell.side()] = shown(cell, dropped(cell, {p}));
      }
      if constexpr (Body::makes_dv) weights.set(pair, sides[0], sides[1]);
    }
    if constexpr (!makes_ds) return;

    Mma::wait(dp);
    WF_UNROLL for (const auto pair : scores.pairs()) {
      float sides[2];
      WF_UNROLL for (const auto cell : scores.both(pair)) {
        sides[cell.side()] = shown(
            cell, scores[cell] * (dropped(cell, {dp[cell]}) - statistic(cell, Statistic::delta)));
        if constexpr (Body::sums_scores) scores[cell] = sides[cell.side()];
      }
      ds.set(pair, sides[0], sides[1]);
    }
  }

  // ---- dq, atomically

  /// Holds a step's ds, keys by queries, where dq's matmul finds both warpgroups' shares.
  WF_DEVICE DsTile& ds_tile() const {
    return *reinterpret_cast<DsTile*>(shared.exchange + next_ds.slot * int{sizeof(DsTile)});
  }

  WF_DEVICE void share(Operand& ds) {
    WF_UNROLL for (const auto pair : ds.pairs()) {
      write(ds_tile().template at<unsigned>(pair.row(warp), 8 * pair.block(), 2 * quad_lane()),
            ds[pair]);
    }
    fence_async_proxy();
    arrive(shared.ds_written + next_ds.slot);
  }

  /// Each warpgroup takes 64 queries by 64 columns of the tile's dq. A buffer of ds needs no
  /// release: whoever has seen the next one written knows that all are done with this one.
  WF_DEVICE void start_dq(Accumulator<64>& dq) {
    wait_for_phase(shared.ds_written + next_ds.slot, next_ds.lap);
    const auto panel = [](auto tile, unsigned first) {
      return transposed(tile.after_rows(first / 64 * Body::rows)).template slice<64>(0);
    };
    const auto ds = panel(ds_tile().address(), dq_row());
    const auto keys = panel(own().inner.address(), dq_column());
    Mma::fence();
    Mma::multiply(dq, ds, keys);
    Mma::commit();
    next_ds.advance();
  }

  WF_DEVICE unsigned dq_row() const { return columns > 64 ? warp / 4 * 64 : 0; }
  WF_DEVICE unsigned dq_column() const { return inner_width > 64 ? warp / 4 * 64 : 0; }

  /// The sums lie in blocks of 8 by 8, so that a warp adds to 256 bytes in a row.
  WF_DEVICE void add_dq(ColumnTile tile, const Accumulator<64>& dq) const {
    const bool repeats_the_first = columns * inner_width == 64 * 64 && warp >= 4;
    if (repeats_the_first || tile.first / 4 >= body.column_count) return;
    const long long query = tile.first / 4 + dq_row() + warp % 4 * 16;
    float* sums = sums_of(body, item.batch, tile.head) + query * inner_width + 8 * dq_column() +
                  2 * lane_index();
    WF_UNROLL for (const auto pair : dq.pairs()) {
      atomic_add_pair(sums + pair.own_row() * 8 * inner_width + pair.block() * 64, dq[pair],
                      dq[pair.right()]);
    }
  }

  // ---- The loop

  /// Returns whether the item has more tiles. `accumulate` is false for its first.
  WF_DEVICE bool step(auto& d_inner, auto& dv, bool accumulate) {
    shared.other_ring.wait_until_full(next_tile);
    Scores scores, dp;
    Operand weights, ds;
    Mma::fence();
    start_scores(scores, own().inner.address(), other().inner.address());
    if constexpr (makes_ds) start_scores(dp, own().outer_address(), other().outer_address());
    // Only now: whatever comes before the first matmul delays it, and this cost up to 7%.
    ColumnTile tile = read(shared.tiles + next_tile.slot);
    tile.first = from_first_lane(tile.first);
    if ((tile.first & partly_hidden) != 0) {
      differentiate<true>(tile, scores, dp, weights, ds);
    } else {
      differentiate<false>(tile, scores, dp, weights, ds);
    }
    const bool ends = (tile.first & ends_item) != 0;
    if (ends && !Body::adds_dq) shared.own_ring.release_by_thread(next_item.slot);
    if constexpr (Body::adds_dq) share(ds);
    if constexpr (Body::sums_scores) sum_scores(body, shared.exchange, item, tile, warp, scores);

    const auto fence_operands = [&] {
      if constexpr (Body::makes_inner) fence_registers(d_inner), fence_registers(ds);
      if constexpr (Body::makes_dv) fence_registers(dv), fence_registers(weights);
    };
    fence_operands();
    Mma::fence();
    if constexpr (Body::makes_dv) start_gradient(dv, weights, other().outer_address(), accumulate);
    // dq goes in the middle, so that its atomics run during dk.
    Accumulator<64> dq;
    if constexpr (Body::adds_dq) start_dq(dq);
    if constexpr (Body::makes_inner)
      start_gradient(d_inner, ds, other().inner.address(), accumulate);
    if constexpr (Body::adds_dq) {
      Mma::wait<1>(dq);
      if (ends) shared.own_ring.release_by_thread(next_item.slot);
      add_dq(tile, dq);
    }
    Mma::wait();
    fence_operands();
    shared.other_ring.release_by_thread(next_tile.slot);
    next_tile.advance();
    return !ends;
  }

  WF_DEVICE void store(const auto& gradient, float factor, Element* to,
                       const long long (&strides)[4], int size) const {
    WF_UNROLL for (int r = 0; r < 2; ++r) {
      const int row = item.first + row_of(warp, r);
      gradient.store_row(r,
                         to + item.batch * strides[1] + row * strides[2] + item.head * strides[3],
                         row < body.row_count ? size : 0, [&](float sum) { return sum * factor; });
    }
  }

  WF_DEVICE void run() {
    Accumulator<inner_width> d_inner;  // dq or dk
    Accumulator<outer_width> dv;
    for (; begin_item(); next_item.advance()) {
      WF_NO_UNROLL for (bool accumulate = false; step(d_inner, dv, accumulate);) accumulate = true;
      if constexpr (Body::makes_inner) {
        store(d_inner, body.natural_scale, body.out, body.out_strides, body.out_size);
      }
      if constexpr (Body::makes_dv) store(dv, 1, body.dv, body.dv_strides, body.dv_size);
    }
  }
};

template <GradientBody Body>
WF_DEVICE void run_attention_gradient(const Body& body) {
  auto& shared = *reinterpret_cast<GradientShared<Body>*>(shared_memory());
  static_assert(sizeof(shared) <= Body::shared_bytes);
  set_up_barriers([&] {
    shared.own_ring.initialize(2 * Body::rows);
    shared.other_ring.initialize(2 * Body::rows);
    for (Barrier& written : shared.ds_written) initialize(&written, 2 * Body::rows);
  });
  if (const unsigned warp = warp_index(); warp < 4) {
    give_up_registers<24>();
    if (warp == 0) GradientProducer<Body>{body, shared}.run();
  } else {
    take_registers<240>();
    GradientConsumer<Body>{body, shared, warp - 4}.run();
  }
}

}  // namespace wf
