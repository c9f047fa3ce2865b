// The schedule of attention's backward pass on Hopper. Blocks are persistent and warp-specialised:
// one warp loads (gradient_producer.cuh), and two warpgroups compute (gradient_rows.cuh).
//
// The two warpgroups drift apart, and one's arithmetic runs while the other has the tensor cores.
#pragma once

#include "gradient_producer.cuh"
#include "gradient_rows.cuh"

namespace wf {

template <class Body>
struct GradientConsumer : GradientRows<Body> {
  using Base = GradientRows<Body>;
  using Base::body, Base::warp, Base::item, Base::makes_ds;
  using typename Base::Mma, typename Base::DsTile;
  static_assert(!Body::adds_dq || Body::exchange_bytes == 2 * sizeof(DsTile));

  GradientShared<Body>& shared;
  Cursor<Body::own_depth> next_item;
  Cursor<Body::depth> next_tile;
  Cursor<2> next_ds;

  /// Returns false when there are no more.
  WF_DEVICE bool begin_item() {
    shared.own_ring.wait_until_full(next_item);
    item = read(shared.items + next_item.slot);
    if (from_first_lane(item.first) < 0) return false;
    this->begin(own());
    return true;
  }

  WF_DEVICE auto& own() const { return shared.own[next_item.slot]; }
  WF_DEVICE auto& other() const { return shared.other[next_tile.slot]; }

  template <bool Partial>
  WF_DEVICE void differentiate(ColumnTile tile, auto& scores, auto& dp, auto& weights,
                               auto& ds) const {
    const auto visible = this->template find_weights<Partial>(tile, other(), scores, weights);
    if constexpr (makes_ds) this->template find_ds<Partial>(tile, other(), visible, scores, dp, ds);
  }

  // ---- dq, atomically

  /// Holds a step's ds, keys by queries, where dq's matmul finds both warpgroups' shares.
  WF_DEVICE DsTile& ds_tile() const {
    return *reinterpret_cast<DsTile*>(shared.exchange + next_ds.slot * int{sizeof(DsTile)});
  }

  WF_DEVICE void share(auto& ds) {
    this->write_ds(ds_tile(), ds);
    fence_async_proxy();
    arrive(shared.ds_written + next_ds.slot);
  }

  /// A buffer of ds needs no release: whoever has seen the next one written knows that all are done
  /// with this one.
  WF_DEVICE void start_dq(auto& dq) {
    wait_for_phase(shared.ds_written + next_ds.slot, next_ds.lap);
    Base::start_dq(dq, ds_tile(), own());
    next_ds.advance();
  }

  // ---- The loop

  /// Returns whether the item has more tiles. `accumulate` is false for its first.
  WF_DEVICE bool step(auto& d_inner, auto& dv, bool accumulate) {
    shared.other_ring.wait_until_full(next_tile);
    typename Base::Scores scores, dp;
    typename Base::Operand weights, ds;
    Mma::fence();
    this->start_scores(scores, own().inner.address(), other().inner.address());
    if constexpr (makes_ds) this->start_scores(dp, own().outer_address(), other().outer_address());
    // Only now: whatever comes before the first matmul delays it, and this cost up to 7%.
    ColumnTile tile = read(shared.tiles + next_tile.slot);
    tile.first = from_first_lane(tile.first);
    this->draw(tile);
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
    if constexpr (Body::makes_dv)
      this->start_gradient(dv, weights, other().outer_address(), accumulate);
    // dq goes in the middle, so that its atomics run during dk.
    Accumulator<Base::dq_width> dq;
    if constexpr (Body::adds_dq) start_dq(dq);
    if constexpr (Body::makes_inner)
      this->start_gradient(d_inner, ds, other().inner.address(), accumulate);
    if constexpr (Body::adds_dq) {
      Mma::template wait<1>(dq);
      if (ends) shared.own_ring.release_by_thread(next_item.slot);
      this->add_dq(tile, dq);
    }
    Mma::wait();
    fence_operands();
    shared.other_ring.release_by_thread(next_tile.slot);
    next_tile.advance();
    return !ends;
  }

  WF_DEVICE void run() {
    Accumulator<Base::inner_width> d_inner;  // dq or dk
    Accumulator<Base::outer_width> dv;
    for (; begin_item(); next_item.advance()) {
      WF_NO_UNROLL for (bool accumulate = false; step(d_inner, dv, accumulate);) accumulate = true;
      this->store(d_inner, dv);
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
    if (warp == 0) GradientProducer<Body>{{body}, shared}.run();
  } else {
    take_registers<240>();
    GradientConsumer<Body>{{body, warp - 4}, shared}.run();
  }
}

}  // namespace wf
