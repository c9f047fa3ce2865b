// The GEMM of a few tokens by compressed weights, which a *prologue* unpacks on the way from global
// memory to the tensor cores. It suits every GPU, and nothing passes through shared memory but the
// sums: a block takes a few strips of 16 weight rows, and its warps take the steps of k in turn.
//
// The weights are mma.sync's A, so the tokens need only fill its short side. A sum does not depend
// on the order of its terms. So each lane takes a *run* of neighbours along k from both operands,
// and feeds them in as if they lay where the instruction expects them. No weight is reordered.
#pragma once

#include "mma_sync.cuh"

namespace wf {

/// Its axes are the weights' rows, the steps, a quad's lanes and the elements of a pack. Each
/// element holds so many `parts`, which are neighbouring weights.
template <class Body>
concept SkinnyBody = PackedBody<Body> && requires(const Body& body, typename Body::At at) {
  needs(body.parts, body.strips, body.token_groups, body.warps, body.x, body.x_stride, body.out,
        body.out_strides, body.m, body.n, body.k_steps, body.token_tiles, body.load(Pass<0>{}, at));
};

template <SkinnyBody Body>
struct SkinnyMatmul {
  using T = typename Body::T;
  static constexpr int run = Body::pack_size * Body::parts;
  static constexpr int rows = 16 * Body::strips, tokens = 16 * Body::token_groups;
  using Sums = Accumulator<16>[Body::strips][Body::token_groups];
  using Partials = float[Body::warps][tokens][rows + 4];  // padded, to spread over the banks
  static_assert(sizeof(Partials) <= Body::shared_bytes);

  const Body& body;
  const int first_row = body.token_tiles.quotient(block_index()) * rows;
  const int first_token = body.token_tiles.remainder(block_index()) * tokens;

  /// Past an edge, the last row or token is read again, and its sums are never stored.
  WF_DEVICE typename Body::At point(int strip, int r, int step) const {
    const int row = minimum(first_row + row_of(strip, r), body.n - 1), lane = quad_lane();
    return {{row, step, lane, 0}, whole_pack<Body::pack_size>};
  }
  WF_DEVICE Pack<T, run> load_token(int group, int r, int step) const {
    const int token = minimum(first_token + row_of(group, r), body.m - 1);
    return read(reinterpret_cast<const Pack<T, run>*>(body.x + token * body.x_stride) +
                (4 * step + quad_lane()));
  }

  WF_DEVICE void take_step(Sums& sums, int step) const {
    RowVector<typename Body::Loaded0> loaded[Body::strips];
    RowVector<Pack<T, run>> x[Body::token_groups];
    WF_UNROLL for (int i = 0; i < 2 * Body::strips; ++i) loaded[i / 2][i % 2] =
        body.load(Pass<0>{}, point(i / 2, i % 2, step));
    WF_UNROLL for (int i = 0; i < 2 * Body::token_groups; ++i) x[i / 2][i % 2] =
        load_token(i / 2, i % 2, step);

    WF_UNROLL for (int strip = 0; strip < Body::strips; ++strip) {
      RowVector<PerElement<float, run>> weights;
      WF_UNROLL for (int r = 0; r < 2; ++r)
          body.apply(Pass<0>{}, point(strip, r, step), loaded[strip][r], weights[r]);
      WF_UNROLL for (int first = 0; first < run; first += 4) {
        RegisterOperand<T, 16> a, b;
        WF_UNROLL for (const auto pair : a.pairs()) {
          const float* own = weights[pair.own_row()].values + first + 2 * pair.block();
          a.set(pair, own[0], own[1]);
        }
        WF_UNROLL for (int group = 0; group < Body::token_groups; ++group) {
          WF_UNROLL for (const auto pair : b.pairs()) b[pair] =
              x[group][pair.own_row()].words[first / 2 + pair.block()];
          MmaSync::add_by_rows(sums[strip][group], a, b);
        }
      }
    }
  }

  /// Adds up the warps' sums, in a fixed order.
  WF_DEVICE void store(const Sums& sums, int warp) const {
    auto& partials = *reinterpret_cast<Partials*>(shared_memory());
    WF_UNROLL for (int strip = 0; strip < Body::strips; ++strip) {
      WF_UNROLL for (int group = 0; group < Body::token_groups; ++group) {
        WF_UNROLL for (const auto cell : Accumulator<16>::cells()) {
          write(&partials[warp][cell.column(16 * group)][cell.row(strip)],
                sums[strip][group][cell]);
        }
      }
    }
    sync_block();
    WF_NO_UNROLL for (unsigned i = thread_index(); i < tokens * rows;
                      i += Body::warps * warp_size) {
      float total = 0;
      WF_UNROLL for (const auto& of_warp : partials) total += read(&of_warp[i / rows][i % rows]);
      const int token = first_token + i / rows, row = first_row + i % rows;
      if (token < body.m && row < body.n)
        store_one(body.out + token * body.out_strides[0] + row * body.out_strides[1], total);
    }
  }
};

template <class Body>
WF_DEVICE void run_skinny_matmul(const Body& body) {
  const SkinnyMatmul<Body> block{body};
  const int warp = warp_index();
  typename SkinnyMatmul<Body>::Sums sums = {};
  WF_NO_UNROLL for (int step = warp; step < body.k_steps; step += Body::warps)
      block.take_step(sums, step);
  block.store(sums, warp);
}

}  // namespace wf
