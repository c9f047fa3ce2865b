// The GEMM of every GPU from Ampere on, for accumulators that stay in the tensor cores. A block's
// warps lie in two rows, so its slabs are 32 high, and a warp takes 16 rows of each. That is mostly
// 64 by 64 in all, which reads the least from shared memory for its size. Where an SM holds two
// blocks, one's epilogue runs while the other multiplies.
#pragma once

#include "matmul_block.cuh"

namespace wf {

template <class Body>
struct MultistageMatmul : MatmulBlock<Body> {
  using Block = MatmulBlock<Body>;
  using Block::body, Block::shared, Block::first_tile, Block::job;
  static constexpr int slabs = Body::tile_rows / 32;
  static constexpr int share = Body::slab_columns / Body::products;  // of each product's columns

  /// A warp's operands for 32 bytes of k.
  struct Operands {
    Fragments<typename Body::A, slabs> a;
    Fragments<typename Body::B, Body::slab_columns / 16> b;
  };

  WF_DEVICE Operands load(int slot, int step, unsigned warp) const {
    const auto start = shared.buffers[slot].a[0].address();
    const auto a = Block::OperandA::of(start).template slice<16>(warp % 2 * 16);
    const auto b = Block::b_after(start).template slice<share>(warp / 2 * share);
    Operands loaded;
    WF_UNROLL for (int i = 0; i < slabs; ++i)
        MmaSync::load<true>(loaded.a.values[i], a, 32 * i, step);
    WF_UNROLL for (int i = 0; i < Body::slab_columns; i += 16) {
      MmaSync::load<false>(loaded.b.values[i / 16], b, i / share * Block::width + i % share, step);
    }
    return loaded;
  }

  static WF_DEVICE void multiply(auto& results, const Operands& operands) {
    WF_UNROLL for (int i = 0; i < Body::slab_columns; i += 16) {
      MmaSync::add<typename Body::B>(results, i, operands.a, operands.b.values[i / 16]);
    }
  }

  WF_DEVICE void run() const {
    Multistage<Block> ring{*this};
    ring.template start<Body::depth - 1>();
    const unsigned warp = Block::warp();
    Cursor<Body::depth> next;
    WF_NO_UNROLL for (int number = first_tile; number < body.tiles; number += body.clusters) {
      typename Block::Slab results[slabs] = {};
      // Each quarter of a step loads the next one's operands, and then multiplies its own. So the
      // tensor cores have work while the block meets, and while it starts its copies.
      Operands operands = load(next.slot, 0, warp);
      WF_NO_UNROLL for (int left = Block::steps_of(job(number)); left > 0; --left) {
        WF_UNROLL for (int quarter = 1; quarter <= 4; ++quarter) {
          if (quarter == 4) ring.wait_for_next(), next.advance();
          const Operands coming = load(next.slot, quarter % 4, warp);
          multiply(results, operands);
          operands = coming;
          if (quarter == 1) ring.fetch(next.slot == 0 ? Body::depth - 1 : next.slot - 1);
        }
      }
      TilePlace own = job(number);
      own.column += warp / 2 * share;
      if (own.column < body.n) run_epilogue<2>(body, own, results, shared.subtiles[warp]);
    }
    wait_for_copies();
  }
};

template <MatmulBody Body>
WF_DEVICE void run_multistage_matmul(const Body& body) {
  MultistageMatmul<Body>{{body}}.run();
}

}  // namespace wf
