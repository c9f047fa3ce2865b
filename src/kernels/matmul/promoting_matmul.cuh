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

namespace wf {

/// One operand's scales in global memory.
struct Scales {
  const float* data;
  const long long (
      &layout)[6];  // strides of matrix, line and step; their last two's shifts; the last step

  /// A `line` is a row of A or a column of B.
  WF_DEVICE const float* at(int matrix, int line, int step) const {
    return data + matrix * layout[0] + (line >> static_cast<int>(layout[3])) * layout[1] +
           (minimum(step, static_cast<int>(layout[5])) >> static_cast<int>(layout[4])) * layout[2];
  }
};

template <class Body>
struct PromotingMatmul : MatmulBlock<Body> {
  using Block = MatmulBlock<Body>;
  using Block::body, Block::shared, Block::first_tile, Block::job, Block::width, Block::widens;
  static constexpr int slabs = Body::tile_rows / 128;  // of 64 rows, for each warpgroup
  static constexpr int count = Body::tile_columns / 2;
  using Sums = typename Body::TensorSum[count];

  /// The producer's three spare warps take turns to put a step's scales beside its operands.
  WF_DEVICE void fetch_scales(int wait) const {
    Cursor<Body::depth> next;
    WF_NO_UNROLL for (int number = first_tile; number < body.tiles; number += body.clusters) {
      const Job tile = job(number);
      WF_NO_UNROLL for (int i = 0; i < tile.steps; ++i, next.advance()) {
        if (wait-- > 0) continue;
        wait = 2;
        const int step = tile.first_k / Body::step_k + i;
        float* to = shared.scales[next.slot];
        shared.ring.wait_until_free(next);
        if constexpr (Body::a_scaled) {
          WF_NO_UNROLL for (int row = lane_index(); row < Body::tile_rows; row += warp_size) {
            copy_async<4>(to + row, body.a_scales().at(tile.a_matrix,
                                                       minimum(tile.row + row, body.m - 1), step));
          }
        }
        if constexpr (Body::b_scaled) {
          WF_UNROLL for (int first = 0; first < Body::tile_columns;
                         first += Body::b_scales_alike ? width : warp_size) {
            const int column = minimum<int>(tile.column + first % width + lane_index(), body.n - 1);
            copy_async<4>(to + Body::tile_rows + first + lane_index(),
                          body.b_scales(first / width).at(tile.b_matrix, column, step));
          }
        }
        wait_for_copies();
        arrive(shared.ring.full + next.slot);
      }
    }
  }

  /// The first of this thread's two rows in a slab. The other lies 8 below.
  static WF_DEVICE int own_row() { return thread_index() / warp_size % 4 * 16 + lane_index() / 4; }

  WF_DEVICE void multiply_widened(Sums& sums, const char* buffer, int first_row) const {
    using B = typename Body::B;
    unsigned pairs[8][4];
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
      const Factor<false> b{shared_address(buffer) + Block::a_bytes +
                            step / 4 * Block::b_panel_bytes};
      multiply_registers<is_same<B, bfloat16>, false>(sums, pairs[step], b.at(step % 4), step > 0);
    }
    commit_products();
    wait_for_products<0>();
    WF_UNROLL for (auto& fragment : pairs) pin(fragment);
  }

  /// Piece i times piece j is about 2^(-8 (i + j)) of the whole. The least products come first,
  /// where truncating loses least, and those that float32 would not show are left out.
  WF_DEVICE void start_pieces(Sums& sums, unsigned buffer, int first_row) const {
    constexpr int last = Body::a_panels - 1;
    begin_products();
    WF_UNROLL for (int order = last; order >= 0; --order) {
      WF_UNROLL for (int i = 0; i <= order; ++i) {
        WF_UNROLL for (int step = 0; step < 4; ++step) {
          Block::multiply(sums, buffer + i * Block::a_panel_bytes, first_row,
                          buffer + Block::a_bytes + (order - i) * Block::b_panel_bytes, step,
                          order < last || i + step > 0);
        }
      }
    }
    commit_products();
  }

  WF_DEVICE void add_step(float (&totals)[count], int slot, int first_row, bool releases) const {
    Sums sums;
    if constexpr (!widens) start_pieces(sums, shared_address(shared.buffers[slot]), first_row);

    const float* of_columns = shared.scales[Block::scaled ? slot : 0] + Body::tile_rows;
    float scales[Body::products][2];
    WF_UNROLL for (int i = 0; i < 2 * Body::products; ++i) {
      float& scale = scales[i / 2][i % 2] = 1;
      if constexpr (Body::a_scaled)
        scale = read(shared.scales[slot] + first_row + own_row() + i % 2 * 8);
      if constexpr (Body::b_scales_alike) scale *= read(of_columns + i / 2 * width);
    }
    if constexpr (widens) multiply_widened(sums, shared.buffers[slot], first_row);
    wait_for_products<0>();
    pin(sums);

    constexpr bool by_column = Body::b_scaled && !Body::b_scales_alike;
    const auto release = [&] {
      if constexpr (Block::scaled || widens) sync_warp();
      shared.ring.release(slot, body.cluster);
    };
    if (releases && !by_column) release();
    WF_UNROLL for (int i = 0; i < count; ++i) {
      float scale = scales[i * 2 / width][i % 4 / 2];
      if constexpr (by_column) {
        scale *= read(reinterpret_cast<const Pack<float, 2>*>(of_columns + i / 4 * 8) +
                      lane_index() % 4)[i % 2];
      }
      totals[i] = fmaf(static_cast<float>(sums[i]), scale, totals[i]);
    }
    pin(totals);  // or the next products would start first, into registers that are not there
    if (releases && by_column) release();
  }

  WF_DEVICE void consume(int team) const {
    Cursor<Body::depth> next;
    WF_NO_UNROLL for (int number = first_tile; number < body.tiles; number += body.clusters) {
      const int steps = Block::steps_of(job(number));
      float totals[slabs][count] = {};
      WF_NO_UNROLL for (int step = 0; step < steps; ++step, next.advance()) {
        shared.ring.wait_until_full(next);
        WF_UNROLL for (int slab = 0; slab < slabs; ++slab) {
          add_step(totals[slab], next.slot, (team * slabs + slab) * 64, slab == slabs - 1);
        }
      }
      TilePlace half = job(number);
      half.row += team * slabs * 64;
      run_epilogue(body, half, totals, shared.chunks[warp_index() - 4]);
    }
  }
};

template <class Body>
WF_DEVICE void run_promoting_matmul(const Body& body) {
  const PromotingMatmul<Body> block{{body}};
  block.start(8);
  const int warp = warp_index();
  if (warp < 4) {
    give_up_registers<40>();
    if (thread_index() == 0) block.produce();
    if constexpr (MatmulBlock<Body>::scaled) {
      if (warp > 0) block.fetch_scales(warp - 1);
    }
  } else {
    take_registers<232>();
    block.consume(warp / 4 - 1);
  }
}

}  // namespace wf
