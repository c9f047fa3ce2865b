// The skeleton of attention's backward pass.
//
// A block keeps 128 rows of one side in shared memory and their gradients in registers, while tiles
// of the other side stream past (gradient_producer.cuh). Each step makes the scores again, and the
// cotangents dp of their weights p:
//
//   p = exp(score(own . other) - lse)      dp = own_outer . other_outer
//   ds = p (dp - delta) slope              dq or dk += ds . other         dv += p . other_outer
//
// With keys as the rows, the scores come out transposed, which is how dk and dv need them, so they
// go from one product to the next without leaving the registers. dq needs them the other way round.
// Either it gets a pass of its own, with queries as the rows; or, if the body `adds_dq`, ds goes
// through shared memory to a fifth product, which is added to dq atomically. A pass that
// `sums_scores` makes no further product, and its slope is by a lookup (score_sums.cuh).
//
// The two warpgroups drift apart, and one's arithmetic runs while the other has the tensor cores.
#pragma once

#include "gradient_producer.cuh"
#include "score_sums.cuh"

namespace wf {

template <class Body>
struct GradientConsumer {
  using Shared = GradientShared<Body>;
  using Own = typename Shared::Own;
  using Other = typename Shared::Other;
  using Element = typename Body::Element;
  using One = PerLane<float, 1>;
  static constexpr bool brain_float = is_same<Element, bfloat16>;
  static constexpr bool makes_ds = Body::makes_inner || Body::sums_scores;
  static constexpr int columns = Body::columns;
  static constexpr int inner_width = Own::inner_panels * panel_width;
  static constexpr int outer_width = Own::outer_panels * panel_width;

  using Scores = float[columns / 2];
  using Packed = unsigned[columns / 16][4];

  const Body& body;
  Shared& shared;
  const unsigned warp;  // among the consumers
  Cursor<Body::own_depth> next_item;
  Cursor<Body::depth> next_tile;
  Cursor<2> next_ds;

  // Of the current item, and of this thread's two rows.
  RowItem item;
  int positions[2];
  float row_statistics[2][3];

  /// Returns false when there are no more.
  WF_DEVICE bool begin_item() {
    shared.own_ring.wait_until_full(next_item);
    item = read(shared.items + next_item.slot);
    if (from_first_lane(item.first) < 0) return false;
    WF_UNROLL for (int r = 0; r < 2; ++r) {  // a row past the end pretends to be the last
      positions[r] = minimum(item.first + row_of(warp, r), body.row_count - 1);
      if constexpr (!Body::by_keys) {
        WF_UNROLL for (int which = 0; which < 3; ++which) {
          row_statistics[r][which] =
              shared.own[next_item.slot].statistic_of(row_of(warp, r), Statistic{which});
        }
      }
    }
    return true;
  }

  // ---- Products

  template <int Steps>
  WF_DEVICE void start_scores(Scores& scores, int own_offset, int other_offset) const {
    const unsigned own = shared_address(shared.own[next_item.slot].bytes) + own_offset +
                         warp / 4 * 64 * panel_row_bytes;
    const unsigned other = shared_address(shared.other[next_tile.slot].bytes) + other_offset;
    WF_UNROLL for (int step = 0; step < Steps; ++step) {
      multiply_tiles<brain_float, false, false>(
          scores, Factor<false>{own}.at(step % 4, step / 4 * Body::rows),
          Factor<false>{other}.at(step % 4, step / 4 * columns), step > 0);
    }
    commit_products();
  }

  WF_DEVICE void start_sums(auto& sums, const Packed& factors, int offset, bool keep) const {
    const Factor<true, columns> other{shared_address(shared.other[next_tile.slot].bytes) + offset};
    WF_UNROLL for (int step = 0; step < columns / 16; ++step) {
      multiply_registers<brain_float>(sums, factors[step], other.at(step), keep || step > 0);
    }
    commit_products();
  }

  // ---- From scores to their cotangents

  /// Of score `i`'s query.
  WF_DEVICE float statistic(int i, Statistic which) const {
    if constexpr (Body::by_keys) {
      return shared.other[next_tile.slot].statistics_of(i / 4, lane_index() % 4, which)[i % 2];
    }
    return row_statistics[i / 2 % 2][static_cast<int>(which)];
  }

  static WF_DEVICE void keep_pair(Packed& packed, int i, const float (&pair)[2]) {
    packed[i / 8][i / 2 % 4] = Format<Element>::encode_pair(pair[0], pair[1]);
  }

  /// Waits for the two products, and leaves the factors of the next two. In a `Partial` tile,
  /// nothing that is hidden may get through, not even NaN, and queries may have shifts.
  template <bool Partial>
  WF_DEVICE void differentiate(ColumnTile tile, Scores& scores, Scores& dp, Packed& weights,
                               Packed& ds) const {
    const auto column = [&](int i) { return tile.first / 4 + column_of(i); };
    const auto at = [&](int i) {
      return crossing<Body>(item.batch, tile.head, positions[i / 2 % 2],
                            Partial ? minimum(column(i), body.column_count - 1) : column(i));
    };
    unsigned visible[(columns / 2 + 31) / 32] = {};
    WF_UNROLL for (int i = 0; Partial && i < columns / 2; ++i) {
      if (body.visible(at(i))[0] & (column(i) < body.column_count)) visible[i / 32] |= 1U << i % 32;
    }
    WF_UNROLL for (int r = 0; Partial && Body::adds_dq && r < 2; ++r) {
      const unsigned others =
          item.first + row_of(warp, r) < body.row_count ? ~0U : 0xccccccccU >> 2 * r;
      WF_UNROLL for (unsigned& word : visible) word &= others;
    }
    const auto shown = [&](int i, float x) {
      return !Partial || has_lane(visible[i / 32], i % 32) ? x : 0;
    };
    const auto dropped = [&](int i, float x) {
      const One one{x};
      return body.weight(at(i), &one)[0];
    };

    wait_for_products<makes_ds ? 1 : 0>();
    pin(scores);
    WF_UNROLL for (int first = 0; first < columns / 2; first += 2) {
      float pair[2];
      WF_UNROLL for (int i = first; i < first + 2; ++i) {
        const One product{scores[i]};
        const float score =
            (Partial ? body.partial_score(at(i), &product) : body.score(at(i), &product))[0];
        const float slope =
            (Partial ? body.partial_slope(at(i), &product) : body.slope(at(i), &product))[0];
        const float gap = Partial ? score - statistic(i, Statistic::shift) : score;
        const float exponent = fmaf(gap, body.scale, -statistic(i, Statistic::offset));
        // The bound is for statistics that come from a log-sum-exp alone.
        const float p = fast_exp2(Partial ? min_nan(exponent, 0) : exponent);
        scores[i] = p * slope;
        pair[i - first] = shown(i, dropped(i, p));
      }
      if constexpr (Body::makes_dv) keep_pair(weights, first, pair);
    }
    if constexpr (!makes_ds) return;

    wait_for_products<0>();
    pin(dp);
    WF_UNROLL for (int first = 0; first < columns / 2; first += 2) {
      float pair[2];
      WF_UNROLL for (int i = first; i < first + 2; ++i) {
        pair[i - first] =
            shown(i, scores[i] * (dropped(i, dp[i]) - statistic(i, Statistic::delta)));
        if constexpr (Body::sums_scores) scores[i] = pair[i - first];
      }
      keep_pair(ds, first, pair);
    }
  }

  // ---- dq, atomically

  /// Holds a step's ds, keys by queries, where dq's product finds both warpgroups' shares.
  WF_DEVICE char* ds_buffer() const {
    return shared.exchange + next_ds.slot * (Body::exchange_bytes / 2);
  }

  WF_DEVICE void share(const Packed& ds) {
    WF_UNROLL for (int i = 0; i < columns / 2; i += 2) {
      char* panel = ds_buffer() + i / 32 * Own::panel_bytes;
      write(reinterpret_cast<unsigned*>(panel +
                                        swizzled(row_of(warp, i / 2 % 2), 2 * column_of(i % 32))),
            ds[i / 8][i / 2 % 4]);
    }
    fence_tensor_units();
    arrive(shared.ds_written + next_ds.slot);
  }

  /// Each warpgroup takes 64 queries by 64 columns of the tile's dq. A buffer of ds needs no
  /// release: whoever has seen the next one written knows that all are done with this one.
  WF_DEVICE void start_dq(float (&dq)[32]) {
    wait_for_phase(shared.ds_written + next_ds.slot, next_ds.lap);
    const Factor<true, Body::rows> ds{shared_address(ds_buffer()) +
                                      dq_row() / 64 * Own::panel_bytes};
    const Factor<true, Body::rows> keys{shared_address(shared.own[next_item.slot].bytes) +
                                        dq_column() / 64 * Own::panel_bytes};
    begin_products();
    WF_UNROLL for (int step = 0; step < Body::rows / 16; ++step) {
      multiply_tiles<brain_float, true, true>(dq, ds.at(step), keys.at(step), step > 0);
    }
    commit_products();
    next_ds.advance();
  }

  WF_DEVICE unsigned dq_row() const { return columns > 64 ? warp / 4 * 64 : 0; }
  WF_DEVICE unsigned dq_column() const { return inner_width > 64 ? warp / 4 * 64 : 0; }

  /// The sums lie in blocks of 8 by 8, so that a warp adds to 256 bytes in a row.
  WF_DEVICE void add_dq(ColumnTile tile, const float (&dq)[32]) const {
    const bool repeats_the_first = columns * inner_width == 64 * 64 && warp >= 4;
    if (repeats_the_first || tile.first / 4 >= body.column_count) return;
    const long long query = tile.first / 4 + dq_row() + warp % 4 * 16;
    float* sums = sums_of(body, item.batch, tile.head) + query * inner_width + 8 * dq_column() +
                  2 * lane_index();
    WF_UNROLL for (int i = 0; i < 32; i += 2) {
      atomic_add_pair(sums + i / 2 % 2 * 8 * inner_width + i / 4 * 64, dq[i], dq[i + 1]);
    }
  }

  // ---- The loop

  /// Returns whether the item has more tiles. `keep` is false for its first.
  WF_DEVICE bool step(auto& inner_sums, auto& outer_sums, bool keep) {
    shared.other_ring.wait_until_full(next_tile);
    ColumnTile tile = read(shared.tiles + next_tile.slot);
    tile.first = from_first_lane(tile.first);

    Scores scores, dp;
    Packed weights, ds;
    begin_products();
    start_scores<Body::inner_steps>(scores, 0, 0);
    if constexpr (makes_ds) start_scores<Body::outer_steps>(dp, Own::outer, Other::outer);
    if ((tile.first & partly_hidden) != 0) {
      differentiate<true>(tile, scores, dp, weights, ds);
    } else {
      differentiate<false>(tile, scores, dp, weights, ds);
    }
    const bool ends = (tile.first & ends_item) != 0;
    if (ends && !Body::adds_dq) shared.own_ring.release_by_thread(next_item.slot);
    if constexpr (Body::adds_dq) share(ds);
    if constexpr (Body::sums_scores) sum_scores(body, shared.exchange, item, tile, warp, scores);

    const auto settle = [&] {
      if constexpr (Body::makes_inner) pin(inner_sums);
      if constexpr (Body::makes_dv) pin(outer_sums);
      WF_UNROLL for (int i = 0; i < columns / 16; ++i) {
        if constexpr (Body::makes_inner) pin(ds[i]);
        if constexpr (Body::makes_dv) pin(weights[i]);
      }
    };
    settle();
    begin_products();
    if constexpr (Body::makes_dv) start_sums(outer_sums, weights, Other::outer, keep);
    // dq goes in the middle, so that its atomics run during dk.
    float dq[32];
    if constexpr (Body::adds_dq) start_dq(dq);
    if constexpr (Body::makes_inner) start_sums(inner_sums, ds, 0, keep);
    if constexpr (Body::adds_dq) {
      wait_for_products<1>();
      pin(dq);
      if (ends) shared.own_ring.release_by_thread(next_item.slot);
      add_dq(tile, dq);
    }
    wait_for_products<0>();
    settle();
    shared.other_ring.release_by_thread(next_tile.slot);
    next_tile.advance();
    return !ends;
  }

  template <int Count>
  WF_DEVICE void write_sums(const float (&sums)[Count], float factor, Element* to,
                            const long long (&strides)[4], int size) const {
    WF_UNROLL for (int r = 0; r < 2; ++r) {
      const int row = item.first + row_of(warp, r);
      write_row<2 * Count>(to + item.batch * strides[1] + row * strides[2] + item.head * strides[3],
                           row < body.row_count ? size : 0,
                           [&](int n, int e) { return sums[4 * n + 2 * r + e] * factor; });
    }
  }

  WF_DEVICE void run() {
    float inner_sums[inner_width / 2];
    float outer_sums[outer_width / 2];
    for (; begin_item(); next_item.advance()) {
      WF_NO_UNROLL for (bool keep = false; step(inner_sums, outer_sums, keep);) keep = true;
      if constexpr (Body::makes_inner) {
        write_sums(inner_sums, body.natural_scale, body.out, body.out_strides, body.out_size);
      }
      if constexpr (Body::makes_dv)
        write_sums(outer_sums, 1, body.dv, body.dv_strides, body.dv_size);
    }
  }
};

template <class Body>
WF_DEVICE void run_attention_gradient(const Body& body) {
  auto& shared = *reinterpret_cast<GradientShared<Body>*>(shared_memory());
  if (thread_index() == 0) {
    shared.own_ring.initialize(2 * Body::rows);
    shared.other_ring.initialize(2 * Body::rows);
    for (Barrier& written : shared.ds_written) initialize(&written, 2 * Body::rows);
    publish_barriers();
  }
  sync_block();

  const unsigned warp = warp_index();
  if (warp < 4) {
    give_up_registers<24>();
    if (warp == 0) GradientProducer<Body>{body, shared}.run();
  } else {
    take_registers<240>();
    GradientConsumer<Body>{body, shared, warp - 4}.run();
  }
}

}  // namespace wf
