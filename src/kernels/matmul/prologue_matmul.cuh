// The mixed-input GEMM, for weights that a *prologue* computes from codes, as int4 ones are. The
// codes are operand A, and a step is 128 bytes of each of their rows. Each thread reads the codes
// of its own cells from shared memory, and hands the tensor cores their weights in registers. So no
// weight is reordered, and the tokens need only fill the instruction's short side.
//
// For few tokens the prologue takes longer than the tensor cores or memory do. Two warpgroups share
// each tile, so that every scheduler has two warps to issue it from.
#pragma once

#include "scales.cuh"

namespace wf {

/// Its axes are the matrices, their rows, the spans of k, a span's eighths, and two for a quad's
/// lanes. `load` reads what a span shares, such as its scale, and `apply` gives a pair of weights.
template <class Body>
concept PrologueBody = requires(const Body& body, typename Body::At at) {
  needs(body.span, body.k, body.ends_mid_step, body.load(Pass<0>{}, at));
};

template <class Body>
struct PrologueMatmul : MatmulBlock<Body> {
  using Block = MatmulBlock<Body>;
  using Block::body, Block::shared, Block::first_tile, Block::job, Block::parts;
  using typename Block::Mma, typename Block::PanelA, typename Block::PanelB, typename Block::Slab;
  using Prologue = typename Body::Prologue;
  static_assert(PrologueBody<Prologue> && Body::tile_rows == 128);
  /// Scales that hold for a whole step go on its sums, so 8-bit weights stay exact.
  static constexpr bool promotes = Body::a_scaled || Body::b_scaled;

  using Weights = RegisterOperand<typename Body::B, panel_width>;
  /// Those of a pair of weights.
  using Codes = Pack<typename Body::A, parts == 1 ? 2 : 1>;
  using PanelCodes = PerElement<Codes, panel_width / 4>;
  struct Spans {
    RowVector<typename Prologue::Loaded0> loaded[Body::step_k / Prologue::span];
  };

  const unsigned warp = Block::warp();
  /// Of this thread's first code in a panel. The compiler must not see into it, or it would not
  /// leave the other codes' distances as constants in their addresses.
  const unsigned first_code =
      opaque(swizzled(row_of(warp, 0), 2 * quad_lane() / parts * sizeof(typename Body::A)));

  /// Of this thread's pair in its row `r`, in the eight columns from `first_k + column` on.
  WF_DEVICE typename Prologue::At point(const Job& job, int r, int first_k, int column) const {
    const int row = job.row + row_of(warp % 4, r), lane = quad_lane();
    const int span = static_cast<unsigned>(first_k) / Prologue::span + column / Prologue::span;
    const bool exists = row < job.end_row &&
                        (!Prologue::ends_mid_step || column < body.prologue.k - first_k - 2 * lane);
    return {{job.a_matrix, row, span, column % Prologue::span / 8, lane / 2, lane % 2},
            Mask{exists}};
  }

  WF_DEVICE Spans load_spans(const Job& job, int first_k) const {
    Spans spans;
    WF_UNROLL for (int i = 0; i < Body::step_k / Prologue::span; ++i) {
      WF_UNROLL for (int r = 0; r < 2; ++r) spans.loaded[i][r] =
          body.prologue.load(Pass<0>{}, point(job, r, first_k, i * Prologue::span));
    }
    return spans;
  }

  WF_DEVICE PanelCodes read_codes(const PanelA& from, int panel) const {
    PanelCodes codes;
    WF_UNROLL for (const auto pair : Weights::pairs()) {
      const int byte = (panel * panel_width + 8 * pair.block()) / parts * sizeof(typename Body::A);
      const char* vector = from.bytes + (first_code ^ byte / 16 * 16);  // as the swizzle has it
      codes[pair.index / 2] = read(reinterpret_cast<const Codes*>(
          vector + (8 * pair.own_row() * panel_row_bytes + byte % 16)));
    }
    return codes;
  }

  WF_DEVICE unsigned unpack(Codes codes, const typename Prologue::At& at,
                            const typename Prologue::Loaded0& loaded) const {
    PerElement<Value<typename Body::A>, 1> both[2] = {{codes[0]}, {codes[parts == 1]}};
    if constexpr (converts_e4m3 && is_same<typename Body::A, float8_e4m3fn> && parts == 1) {
      const Pack<float16, 2> halves{{float16_pair_from_e4m3(codes.words[0])}};  // both at once
      both[0] = {halves[0]}, both[1] = {halves[1]};
    }
    float pair[2];
    body.prologue.apply(Pass<0>{}, at, loaded, both, pair);
    const unsigned rounded = Format<typename Body::B>::encode_pair(pair[0], pair[1]);
    // Past the end of k the tokens are zeros, but a weight might be a NaN.
    return Prologue::ends_mid_step && at.mask == 0 ? 0 : rounded;
  }

  /// Each instruction runs while the next one's weights are unpacked.
  WF_DEVICE void take_step(Slab& sums, const Job& job, int k, const Spans& spans, int slot) const {
    PanelA& a = shared.buffers[slot].a[0];
    const auto b = Block::b_after(a.address());
    Weights weights[2];  // in turns, since wgmma reads its registers as it runs
    PanelCodes coming = read_codes(a, 0);
    WF_UNROLL for (int panel = 0; panel < Body::b_panels; ++panel) {
      const PanelCodes codes = coming;
      if (panel + 1 < Body::b_panels) coming = read_codes(a, panel + 1);
      Weights& own = weights[panel % 2];
      WF_UNROLL for (int step = 0; step < 4; ++step) {
        WF_UNROLL for (const auto pair : Weights::pairs()) {
          if (pair.block() / 2 != step) continue;
          const int column = panel * panel_width + 8 * pair.block(), r = pair.own_row();
          own[pair] = unpack(codes[pair.index / 2], point(job, r, k, column),
                             spans.loaded[column / Prologue::span][r]);
        }
        Mma::fence(own.values[step]);
        Mma::multiply_step(sums, own, b.after(panel * sizeof(PanelB)), step,
                           !promotes || panel > 0);
      }
      Mma::commit();
      if (panel > 0) Mma::template wait<1>(weights[1 - panel % 2]);
    }
    Mma::wait(sums, weights[1]);
  }

  WF_DEVICE void consume(int consumer, auto& ring) const {
    using Scales = TileScales<Body, 1>;
    Subtile& subtile = shared.subtiles[warp];
    Cursor<Body::depth> next;
    Job upcoming;
    Spans coming;
    Scales scales{body};
    const auto prepare = [&](int number) {
      upcoming = job(number);
      upcoming.row += 64 * consumer;
      if (upcoming.steps > 0) coming = load_spans(upcoming, upcoming.first_k);
      scales.start(upcoming);
    };
    prepare(first_tile);
    WF_NO_UNROLL for (int number = first_tile; number < body.tiles; number += body.clusters) {
      const Job half = upcoming;
      Slab totals[1] = {};
      fence_registers(totals);
      int k = half.first_k;
      WF_NO_UNROLL for (int left = Block::steps_of(half); left > 0; --left, k += Body::step_k) {
        // After the wait, the compiler would put these loads off to the end of the step.
        const Spans spans = coming;
        coming = load_spans(half, left > 1 ? k + Body::step_k : k);
        typename Scales::Ready current;
        current.take(scales.loaded, subtile);
        if (left > 1) scales.load();
        scales.advance();

        ring.wait_until_full(next);
        Slab sums;
        take_step(promotes ? sums : totals[0], half, k, spans, next.slot);
        sync_warp();  // one lane releases the buffer for all that read it
        ring.release(next.slot, body.cluster);
        next.advance();
        if constexpr (promotes) {
          WF_UNROLL for (const auto cell : sums.cells()) totals[0][cell] =
              fmaf(sums[cell], current.of(0, cell), totals[0][cell]);
        }
      }
      if (number + body.clusters < body.tiles) prepare(number + body.clusters);
      run_epilogue(body, half, totals, subtile);
    }
  }
};

template <MatmulBody Body>
WF_DEVICE void run_prologue_matmul(const Body& body) {
  const PrologueMatmul<Body> block{{body}};
  block.run(8, [&](int consumer, auto& ring) { block.consume(consumer, ring); });
}

}  // namespace wf
