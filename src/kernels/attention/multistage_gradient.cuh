// The schedule of attention's backward pass on every GPU from Ampere on. A block takes one item,
// and all its warps both load and compute (gradient_rows.cuh). With two buffers, the next tile
// arrives during a step, which then has only one barrier. Where only one fits, it arrives during
// dq's matmul.
#pragma once

#define WF_SHORT_OF_REGISTERS
#include "gradient_rows.cuh"

namespace wf {

template <class Body>
struct MultistageGradient : GradientRows<Body> {
  using Base = GradientRows<Body>;
  using Base::body, Base::warp, Base::item;
  using Loader = CopyLoader<2 * Body::rows>;

  struct Shared {
    OwnTile<Body> own;
    OtherTile<Body> other[Body::depth];
    char exchange[Body::exchange_bytes];  // for ds, on its way from one thread to another
  };
  static_assert(sizeof(Shared) <= Body::shared_bytes && Body::depth > 0);

  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const GradientItems<Body> items{body};

  /// A key that `is_hidden` becomes zeros.
  template <class Tile>
  WF_DEVICE void load(Tile& to, const auto& inner, const auto& outer, int first, int matrix,
                      auto is_hidden) const {
    Mask hidden = 0;
    if constexpr (requires { to.statistics; }) {
      Loader::load(to.statistics, body.statistics, Loader::start_of(body.statistics, matrix),
                   first / 8U);
    } else if constexpr (Body::hides_keys) {
      hidden = Loader::template rows_where<Tile::Inner::rows>(
          [&](int row) { return is_hidden(first + row); });
    }
    Loader::load(to.inner, inner, Loader::start_of(inner, matrix), first, hidden);
    Loader::load(to.outer, outer, Loader::start_of(outer, matrix), first);
  }

  WF_DEVICE void load_other(int slot, ColumnTile tile) const {
    if (tile.first < 0) return;
    load(shared.other[slot], body.other, body.other_outer, tile.first / 4U,
         items.matrix_of(item, tile), [&](int key) { return items.is_unseen(item, tile, key); });
  }

  /// Returns whether any of the queries has a shift. One that sees no key may be NaN, and becomes
  /// zeros. That is rare, and reading the shifts before the load would delay every one.
  template <int Rows>
  WF_DEVICE bool clear_blind(QueryTile<Body, Rows>& queries) const {
    const auto shift = [&](int row) { return queries.statistic(row, Statistic::shift); };
    bool shifted = false;
    WF_UNROLL for (int row = 0; row < Rows; row += warp_size) shifted |=
        shift(row + lane_index()) != 0;
    if (vote(shifted) == 0) return false;
    const auto clear = [&](auto& tile) {
      using Zeros = Pack<typename Body::Element, 8>;
      Loader::each_vector(tile, [&](int row, int column) {
        if (shift(row) == extreme<float, true>())
          write(tile.template at<Zeros>(row, column, 0), Zeros{});
      });
    };
    clear(queries.inner), clear(queries.outer);
    sync_block();
    return true;
  }

  WF_DEVICE void step(auto& d_inner, auto& dv, int slot, ColumnTile tile, ColumnTile next) {
    auto& other = shared.other[slot];
    if constexpr (Body::by_keys) tile.has_shifts = clear_blind(other);
    // Only partial tiles apply shifts.
    const bool is_partial = tile.has_shifts || (tile.first & partly_hidden) != 0;

    typename Base::Scores scores, dp;
    typename Base::Operand weights, ds;
    auto& ds_tile =
        reinterpret_cast<typename Base::DsTile*>(shared.exchange)[Body::adds_dq ? slot : 0];
    const auto fetch_next = [&] {
      if constexpr (Body::depth > 1) load_other(slot ^ 1, next);
    };
    const auto start_dp = [&] {
      this->start_scores(dp, shared.own.outer_address(), other.outer_address());
    };
    this->start_scores(scores, shared.own.inner.address(), other.inner.address());
    // Where there is a dv, dp comes after it, so that their registers are never needed together.
    if constexpr (!Body::makes_dv) start_dp(), fetch_next();
    warp = warp_index(), this->begin(shared.own);  // again, rather than keep registers for that
    this->draw(tile);
    CellMask<Body::columns> visible;
    if (is_partial) {
      visible = this->template find_weights<true>(tile, other, scores, weights);
    } else {
      this->template find_weights<false>(tile, other, scores, weights);
    }
    if constexpr (Body::makes_dv) {
      this->start_gradient(dv, weights, other.outer_address(), true);
      fetch_next();  // whose branch also keeps the compiler from running dv and dp together
    }
    if constexpr (Base::makes_ds) {
      if constexpr (Body::makes_dv) start_dp();
      if (is_partial) {
        this->template find_ds<true>(tile, other, visible, scores, dp, ds);
      } else {
        this->template find_ds<false>(tile, other, visible, scores, dp, ds);
      }
    }
    if constexpr (Body::adds_dq) this->write_ds(ds_tile, ds);
    if constexpr (Body::sums_scores) sum_scores(body, shared.exchange, item, tile, warp, scores);
    if constexpr (Body::makes_inner) this->start_gradient(d_inner, ds, other.inner.address(), true);

    wait_for_copies(), sync_block();
    if constexpr (Body::depth == 1) load_other(0, next);
    if constexpr (Body::adds_dq) {
      static_assert(Body::exchange_bytes == Body::depth * sizeof(ds_tile));
      warp = warp_index();
      Accumulator<Base::dq_width> dq;
      this->start_dq(dq, ds_tile, shared.own);
      this->add_dq(tile, dq);
    }
    if constexpr (Body::depth == 1) wait_for_copies(), sync_block();
  }

  WF_DEVICE void run() {
    item = items.item_at(block_index());
    auto tiles = items.tiles_of(item);
    ColumnTile tile = items.next_tile_of(item, tiles);
    load(shared.own, body.own, body.own_outer, item.first, items.matrix_of(item),
         [&](int key) { return items.is_unseen(item, key); });
    load_other(0, tile);
    wait_for_copies(), sync_block();
    bool own_shifts = false;
    if constexpr (!Body::by_keys) own_shifts = clear_blind(shared.own);

    Accumulator<Base::inner_width> d_inner{};  // dq or dk
    Accumulator<Base::outer_width> dv{};
    WF_NO_UNROLL for (int slot = 0; tile.first >= 0; slot ^= Body::depth - 1) {
      const ColumnTile next = items.next_tile_of(item, tiles);
      step(d_inner, dv, slot, {tile.head, tile.first, own_shifts}, next);
      tile = next;
    }
    this->store(d_inner, dv);
  }
};

template <GradientBody Body>
WF_DEVICE void run_multistage_gradient(const Body& body) {
  MultistageGradient<Body>{{body, warp_index()}}.run();
}

}  // namespace wf
