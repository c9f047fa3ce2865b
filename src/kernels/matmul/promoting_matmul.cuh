// The matmul skeleton for sums that must leave the tensor cores. Those truncate as they add, and
// for FP8 keep only 14 bits. So each step's sums are *promoted*: scaled, and added to float32
// totals by ordinary arithmetic. Two warpgroups share each tile, and one multiplies while the other
// promotes. A step is one of:
//
// - 128 values of k, in FP8 or int8;
// - the same with B in 16 bits, to which A is widened in registers;
// - 64 values of k, with a panel for each bfloat16 piece of a float32.
#pragma once

#include "matmul_block.cuh"
#include "scales.cuh"

namespace wf {

template <class Body>
struct PromotingMatmul : MatmulBlock<Body> {
  using Block = MatmulBlock<Body>;
  using Block::body, Block::shared, Block::first_tile, Block::job, Block::widens;
  static constexpr int slabs = Body::tile_rows / 128;  // of 64 rows, for each warpgroup
  static constexpr int count = Body::tile_columns / 2;
  using Sums = typename Body::TensorSum[count];
  using Fragments = unsigned[8][4];  // of A, for each 16 values of k

  using typename Block::FactorA, typename Block::FactorB;

  WF_DEVICE void start_widened(Sums& sums, Fragments& pairs, const char* buffer, FactorB b,
                               int first_row) const {
    using B = typename Body::B;
    WF_UNROLL for (int i = 0; i < 32; ++i) {
      const unsigned at =
          swizzled(first_row + own_row() + i % 2 * 8, i / 2 * 8 + lane_index() % 4 * 2);
      pairs[i / 4][i % 4] = read(reinterpret_cast<const unsigned short*>(buffer + at));
    }
    // Each product runs while the next one's values are widened.
    WF_UNROLL for (int step = 0; step < 8; ++step) {
      WF_UNROLL for (unsigned& pair : pairs[step]) pair = widen_pair<B, typename Body::A>(pair);
      pin(pairs[step]);
      begin_products();
      multiply_registers<is_same<B, bfloat16>, false>(
          sums, pairs[step], b.after(step / 4 * Block::b_panel_bytes).at(step % 4), step > 0);
    }
  }

  /// Piece i times piece j is about 2^(-8 (i + j)) of the whole, and those that float32 would not
  /// show are left out. The lesser products have sums of their own, or they would be truncated.
  WF_DEVICE void start_pieces(Sums& sums, Sums& lesser, FactorA a, FactorB b, int first_row) const {
    constexpr int last = Body::a_panels - 1;
    begin_products();
    WF_UNROLL for (int order = last; order >= 0; --order) {
      WF_UNROLL for (int i = 0; i <= order; ++i) {
        WF_UNROLL for (int step = 0; step < 4; ++step) {
          Block::multiply(order == 0 ? sums : lesser, a.after(i * Block::a_panel_bytes), first_row,
                          b.after((order - i) * Block::b_panel_bytes), step,
                          (order > 0 && order < last) || i + step > 0);
        }
      }
    }
  }

  /// Whatever a warpgroup does between its products may leave the tensor cores idle. So there it
  /// only promotes, and it finds and awaits the next step's operands while its products run.
  WF_DEVICE void consume(int team) const {
    static_assert(Body::depth > 1, "one buffer is held while the next is awaited");
    using Scales = TileScales<Body, slabs>;
    constexpr int buffer_bytes = sizeof(shared.buffers[0]);
    const int first_row = team * slabs * 64;
    Chunk& chunk = shared.chunks[warp_index() - 4];
    Cursor<Body::depth> next;
    FactorA a(shared_address(shared.buffers[0]) + first_row * panel_row_bytes);
    FactorB b(shared_address(shared.buffers[0]) + Block::a_bytes);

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
      float totals[slabs][count] = {};
      if (steps > 0) shared.ring.wait_until_full(next);
      WF_NO_UNROLL for (int left = steps - 1; left >= 0; --left) {
        typename Scales::Ready current;
        const int slot = next.slot;
        next.advance();
        WF_UNROLL for (int slab = 0; slab < slabs; ++slab) {
          Sums sums, lesser;
          Fragments fragments;
          if constexpr (widens) {
            start_widened(sums, fragments, shared.buffers[slot], b, first_row + slab * 64);
          } else {
            start_pieces(sums, lesser, a, b, slab * 64);
          }
          commit_products();
          if (slab == 0) current.take(scales.loaded, chunk);
          if (slab == 0 && left > 0) {
            scales.load();
            shared.ring.wait_until_full(next);
          }
          if (slab == slabs - 1) {
            const int distance = (next.slot == 0 ? 1 - Body::depth : 1) * buffer_bytes;
            a = a.after(distance);
            b = b.after(distance);
            scales.advance();
          }
          wait_for_products<0>();
          pin(sums);
          if constexpr (Body::a_panels > 1) pin(lesser);
          if constexpr (widens) {
            WF_UNROLL for (auto& fragment : fragments) pin(fragment);
            fence_tensor_units();
            sync_warp();  // one lane releases the buffer for all that read it
          }
          if (slab == slabs - 1) shared.ring.release(slot, body.cluster);
          WF_UNROLL for (int i = 0; i < count; ++i) {
            if constexpr (Body::a_panels > 1) sums[i] += lesser[i];
            totals[slab][i] =
                fmaf(static_cast<float>(sums[i]), current.of_sum(slab, i), totals[slab][i]);
          }
          pin(totals[slab]);  // or the next products would start first, with no registers left
        }
      }
      // Any later, the scales' loads would queue behind the epilogue's stores.
      if (number + body.clusters < body.tiles) prepare(number + body.clusters);
      run_epilogue(body, half, totals, chunk);
    }
  }
};

template <class Body>
WF_DEVICE void run_promoting_matmul(const Body& body) {
  // Left to itself, the compiler would ask where shared memory lies between one step's promotion
  // and the next one's products. That costs a tenth of the speed, and this zero is hidden from it.
  const PromotingMatmul<Body> block{{body, shared_memory() + from_first_lane(lane_index())}};
  block.run(8, [&](int team) { block.consume(team); });
}

}  // namespace wf
