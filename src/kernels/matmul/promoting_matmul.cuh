// The cooperative GEMM, for accumulators that must leave the tensor cores. Those truncate as they
// add, and for FP8 keep only 14 bits. So, as in DeepGEMM, each step's sums are *promoted*: scaled,
// and added to float32 totals by ordinary arithmetic. Two warpgroups share each tile, and one
// multiplies while the other promotes. A step is one of:
//
// - 128 values of k, in FP8 or int8;
// - 64 values of k, with a panel for each bfloat16 piece of a float32 (bfloat16 splitting).
#pragma once

#include "scales.cuh"

namespace wf {

template <class Body>
struct PromotingMatmul : MatmulBlock<Body> {
  using Block = MatmulBlock<Body>;
  using Block::body, Block::shared, Block::first_tile, Block::job;
  static constexpr int slabs = Body::tile_rows / 128;  // of 64 rows, for each warpgroup
  using typename Block::Mma, typename Block::PanelA, typename Block::PanelB;
  using typename Block::Slab, typename Block::OperandA, typename Block::OperandB;

  /// The first pieces' product goes to `sums`. The others go to `lesser`, or they would be
  /// truncated.
  WF_DEVICE void start_pieces(Slab& sums, Slab& lesser, auto a, OperandB b) const {
    Mma::fence();
    each_pair_of_pieces<Body::a_panels>([&](int i, int j, bool follows) {
      Mma::multiply(i + j == 0 ? sums : lesser, a.after(i * sizeof(PanelA)),
                    b.after(j * sizeof(PanelB)), follows && i + j > 0);
    });
  }

  /// Whatever a warpgroup does between its wgmmas may leave the tensor cores idle. So there it
  /// only promotes, and it finds and awaits the next step's operands while they run.
  WF_DEVICE void consume(int consumer, auto& ring) const {
    static_assert(Body::depth > 1, "one buffer is held while the next is awaited");
    using Scales = TileScales<Body, slabs>;
    constexpr int buffer_bytes = sizeof(shared.buffers[0]);
    const int first_row = consumer * slabs * 64;
    Subtile& subtile = shared.subtiles[Block::warp()];
    Cursor<Body::depth> next;
    auto a = OperandA::of(
        shared.buffers[0].a[0].address().after_rows(first_row + Mma::first_row(Block::warp())));
    auto b = Block::b_after(shared.buffers[0].a[0].address());

    Job upcoming;
    Scales scales{body};
    const auto prepare = [&](int number) {
      upcoming = job(number);
      upcoming.row += first_row;
      scales.start(upcoming);
    };
    prepare(first_tile);
    WF_NO_UNROLL for (int number = first_tile; number < body.tiles; number += body.clusters) {
      const Job half = upcoming;
      const int steps = Block::steps_of(half);
      Accumulator<Body::tile_columns> totals[slabs] = {};
      if (steps > 0) ring.wait_until_full(next);
      WF_NO_UNROLL for (int left = steps - 1; left >= 0; --left) {
        typename Scales::Ready current;
        const int slot = next.slot;
        next.advance();
        WF_UNROLL for (int slab = 0; slab < slabs; ++slab) {
          Slab sums, lesser;
          start_pieces(sums, lesser, a.template slice<64>(slab * 64), b);
          Mma::commit();
          if (slab == 0) current.take(scales.loaded, subtile);
          if (slab == 0 && left > 0) {
            scales.load();
            ring.wait_until_full(next);
          }
          if (slab == slabs - 1) {
            const int distance = (next.slot == 0 ? 1 - Body::depth : 1) * buffer_bytes;
            a = a.after(distance);
            b = b.after(distance);
            scales.advance();
          }
          Mma::wait(sums);
          if constexpr (Body::a_panels > 1) fence_registers(lesser);
          if (slab == slabs - 1) ring.release(slot, body.cluster);
          auto& total = totals[slab];
          WF_UNROLL for (const auto cell : sums.cells()) {
            if constexpr (Body::a_panels > 1) sums[cell] += lesser[cell];
            total[cell] = fmaf(static_cast<float>(sums[cell]), current.of(slab, cell), total[cell]);
          }
          fence_registers(total);  // or the next wgmmas would start first, with no registers left
        }
      }
      // Any later, the scales' loads would queue behind the epilogue's stores.
      if (number + body.clusters < body.tiles) prepare(number + body.clusters);
      run_epilogue(body, half, totals, subtile);
    }
  }
};

template <MatmulBody Body>
WF_DEVICE void run_promoting_matmul(const Body& body) {
  // Left to itself, the compiler would ask where shared memory lies between one step's promotion
  // and the next one's wgmmas. That costs a tenth of the speed, and this zero is hidden from it.
  const PromotingMatmul<Body> block{{body, shared_memory() + from_first_lane(lane_index())}};
  block.run(8, [&](int consumer, auto& ring) { block.consume(consumer, ring); });
}

}  // namespace wf
