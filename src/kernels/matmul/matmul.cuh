// The ping-pong GEMM, for accumulators that stay in the tensor cores: of 16-bit floats, and of
// int8. Two warpgroups take tiles in turns, so that one's epilogue runs while the other multiplies.
#pragma once

#include "matmul_block.cuh"

namespace wf {

template <class Body>
struct Matmul : MatmulBlock<Body> {
  using Block = MatmulBlock<Body>;
  using Block::body, Block::shared, Block::first_tile, Block::job, Block::steps_of;
  using typename Block::Mma;
  static constexpr int slabs = Body::tile_rows / 64;  // one instruction takes 64 rows

  WF_DEVICE void multiply(auto& results, int slot, bool accumulate) const {
    const auto a = shared.buffers[slot].a[0].address();
    Mma::fence();
    WF_UNROLL for (int step = 0; step < 4; ++step) {
      WF_UNROLL for (int slab = 0; slab < slabs; ++slab) {
        const auto rows = Block::OperandA::of(a).template slice<64>(64 * slab);
        Mma::multiply_step(results[slab], rows, Block::b_after(a), step, accumulate);
      }
    }
    Mma::commit();
  }

  WF_DEVICE void consume(int consumer) const {
    Cursor<Body::depth> next;
    next.skip(consumer * steps_of(job(first_tile)));
    int turn = consumer ^ 1;  // the parity to wait for: the first starts at once
    WF_NO_UNROLL for (int number = first_tile + consumer * body.clusters; number < body.tiles;
                      number += 2 * body.clusters) {
      const int steps = steps_of(job(number));
      typename Block::Slab results[slabs];
      if constexpr (Block::controlled) {
        WF_UNROLL for (auto& slab : results) slab = {}, fence_registers(slab);
      }
      // An epilogue that a long main loop hides has time to wait, and would find its inputs
      // evicted.
      if (steps <= 24 || number + body.clusters >= body.tiles)
        prefetch_inputs<Body::tile_rows>(body, job(number));
      wait_for_phase(shared.turns + consumer, turn);
      turn ^= 1;
      // One step's wgmmas run while the next one's are queued.
      int previous = 0;
      WF_NO_UNROLL for (int step = 0; step < steps; ++step, next.advance()) {
        shared.ring.wait_until_full(next);
        multiply(results, next.slot, step > 0);
        Mma::template wait<1>();
        if (step > 0) shared.ring.release(previous, body.cluster);
        previous = next.slot;
      }
      arrive(shared.turns + (consumer ^ 1));
      Mma::wait(results);
      if (!Block::controlled || steps > 0) shared.ring.release(previous, body.cluster);
      next.skip(steps_of(job(minimum(number + body.clusters, body.tiles - 1))));
      run_epilogue(body, job(number), results, shared.subtiles[Block::warp()]);
    }
  }
};

template <MatmulBody Body>
WF_DEVICE void run_matmul(const Body& body) {
  const Matmul<Body> block{{body}};
  block.run(4, [&](int consumer, auto&) { block.consume(consumer); });
}

}  // namespace wf
