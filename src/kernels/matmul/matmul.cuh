// The matmul skeleton for sums that stay in the tensor cores: of 16-bit floats, and of int8. Two
// warpgroups take tiles in turns, so that one's epilogue runs while the other multiplies.
#pragma once

#include "matmul_block.cuh"

namespace wf {

template <class Body>
struct Matmul : MatmulBlock<Body> {
  using Block = MatmulBlock<Body>;
  using Block::body, Block::shared, Block::first_tile, Block::job, Block::steps_of;
  static constexpr int slabs = Body::tile_rows / 64;  // one instruction takes 64 rows
  using Sums = typename Body::TensorSum[slabs][Body::tile_columns / 2];

  WF_DEVICE void multiply_step(Sums& sums, int slot, bool keep) const {
    const unsigned buffer = shared_address(shared.buffers[slot]);
    begin_products();
    WF_UNROLL for (int step = 0; step < 4; ++step) {
      WF_UNROLL for (int slab = 0; slab < slabs; ++slab) {
        Block::multiply(sums[slab], typename Block::FactorA(buffer), 64 * slab,
                        typename Block::FactorB(buffer + Block::a_bytes), step, keep || step > 0);
      }
    }
    commit_products();
  }

  WF_DEVICE void consume(int team) const {
    Cursor<Body::depth> next;
    next.skip(team * steps_of(job(first_tile)));
    int turn = team ^ 1;  // the parity to wait for: the first team starts at once
    WF_NO_UNROLL for (int number = first_tile + team * body.clusters; number < body.tiles;
                      number += 2 * body.clusters) {
      const int steps = steps_of(job(number));
      Sums sums;
      if constexpr (Block::controlled) {
        WF_UNROLL for (auto& slab : sums) {
          WF_UNROLL for (auto& sum : slab) sum = 0;
          pin(slab);
        }
      }
      wait_for_phase(shared.turns + team, turn);
      turn ^= 1;
      // One step's products run while the next one's are queued.
      int previous = 0;
      WF_NO_UNROLL for (int step = 0; step < steps; ++step, next.advance()) {
        shared.ring.wait_until_full(next);
        multiply_step(sums, next.slot, step > 0);
        wait_for_products<1>();
        if (step > 0) shared.ring.release(previous, body.cluster);
        previous = next.slot;
      }
      arrive(shared.turns + (team ^ 1));
      wait_for_products<0>();
      WF_UNROLL for (auto& slab : sums) pin(slab);
      if (!Block::controlled || steps > 0) shared.ring.release(previous, body.cluster);
      next.skip(steps_of(job(minimum(number + body.clusters, body.tiles - 1))));
      run_epilogue(body, job(number), sums, shared.chunks[warp_index() - 4]);
    }
  }
};

template <class Body>
WF_DEVICE void run_matmul(const Body& body) {
  const Matmul<Body> block{{body}};
  block.run(4, [&](int team) { block.consume(team); });
}

}  // namespace wf
