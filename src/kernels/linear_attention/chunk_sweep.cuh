// Carries a state along a sequence, a chunk at a time (see chunk.cuh), or its gradient back:
//
//   dX = Tᵀ (Aᵀ dO + K⁻ dS')        dS = e dS' + Q⁺ᵀ dO - (beta K⁺)ᵀ dX
//
// A warpgroup keeps 64 of the state's value columns in registers. It keeps them transposed, with a
// value in each row, so each product's result is the next one's left operand and never passes
// through shared memory. Meanwhile the first warpgroup stores results and loads the next chunks.
// Without queries, the results are U: the gradients need that, and each chunk's state.
#pragma once

#include "chunk.cuh"
#include "pipeline.cuh"

namespace wf {

template <class Body>
struct ChunkSweep {
  using Element = typename Body::Element;
  using Mma = MmaOf<Body>;
  using Square = SquareOf<Body>;
  using KeyRows = KeyRowsOf<Body>;
  using Operand = SquareOperand<Body>;
  using State = Accumulator<Body::key_columns>;
  using NarrowState = RegisterOperand<Element, Body::key_columns>;
  static constexpr int threads = 128, depth = Body::depth;  // threads that move tiles
  static constexpr bool delta = Body::delta, has_queries = Body::has_queries;
  /// A head's decay is in the factors, so one tile is both K⁺ and K⁻.
  static constexpr bool has_reads = delta && Body::by_channel;

  /// The tiles of one chunk.
  struct Stage {
    using Values = SharedTile<Element, chunk_length, panel_width * Body::warpgroups>;
    KeyRows keys[1 + has_reads + has_queries];
    Square squares[Body::warpgroups + has_queries + delta];

    WF_DEVICE KeyRows& writes() { return keys[0]; }
    WF_DEVICE KeyRows& reads() { return keys[has_reads]; }
    WF_DEVICE KeyRows& queries() { return keys[has_reads + has_queries]; }
    /// V or dO. The results then take its place, on their way out.
    WF_DEVICE Values& values() { return reinterpret_cast<Values&>(squares); }
    WF_DEVICE Square& scores() { return squares[Body::warpgroups]; }
    WF_DEVICE Square& inverse() { return squares[Body::warpgroups + has_queries]; }
  };
  struct Shared {
    Stage stages[depth];
    Factors<Body> factors[depth];
  };
  static_assert(sizeof(Shared) <= Body::shared_bytes);

  const Body& body;
  const unsigned warp;                                  // among those that multiply
  const int pair = body.slabs.quotient(block_index());  // of a piece and a head
  const int piece = body.heads.quotient(pair);          // among those of all sequences
  const int first_value = body.slabs.remainder(block_index()) * Stage::Values::columns;
  const Span all = own_piece();
  const int chunks = all.chunks();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());

  /// A long sequence may be cut into pieces, which each have a state of their own.
  WF_DEVICE Span own_piece() const {
    const Span whole = sequence_at(body, body.pieces.quotient(piece), body.heads.remainder(pair));
    const int each = body.pieces.quotient(whole.chunks() + body.pieces.divisor - 1);
    Span own = whole.after(minimum(body.pieces.remainder(piece) * each, whole.chunks()),
                           body.heads.divisor);
    own.end = minimum(whole.end, own.first + each * chunk_length);
    return own;
  }

  WF_DEVICE Span span_at(int step) const {
    return all.after(Body::reverse ? chunks - 1 - step : step, body.heads.divisor);
  }

  // ---- Memory

  WF_DEVICE void load(int slot, int step) const {
    if (step >= chunks) return commit_copies();
    Stage& stage = shared.stages[slot];
    const Span span = span_at(step);
    const int matrix = span.batch * body.heads.divisor + span.head;
    load_tokens<threads>(stage.writes(), body.writes, body.k_group.quotient(matrix), span);
    load_tokens<threads>(stage.values(), body.values, matrix, span, first_value);
    if constexpr (has_reads) load_tokens<threads>(stage.reads(), body.reads, matrix, span);
    if constexpr (delta)
      load_square<threads>(stage.inverse(), body.inverse, span.first_row(chunk_length));
    if constexpr (has_queries) {
      load_tokens<threads>(stage.queries(), body.q, body.q_group.quotient(matrix), span);
      load_square<threads>(stage.scores(), body.scores, span.first_row(chunk_length));
    }
    using Vector = Pack<float, 4>;
    static_assert(sizeof(Factors<Body>) <= threads * sizeof(Vector));
    const auto* factors = reinterpret_cast<const Factors<Body>*>(body.factors) + span.chunk;
    if (const int i = thread_index(); i < sizeof(*factors) / sizeof(Vector)) {
      copy_async<16>(reinterpret_cast<Vector*>(shared.factors + slot) + i,
                     reinterpret_cast<const Vector*>(factors) + i);
    }
    commit_copies();
  }

  /// Stores a finished step's results, and fills its stage again. Each thread stores the vectors
  /// that it then loads, so no barrier lies between.
  WF_DEVICE void recycle(int slot, int step) const {
    if constexpr (Body::writes_results) {
      auto& tile = shared.stages[slot].values();
      const Span span = span_at(step);
      CopyLoader<threads>::each_vector(tile, [&](int row, int column) {
        if (span.first + row >= span.end || first_value + column >= body.value_size) return;
        auto* to = span.row(body.results, body.results_strides, row) + (first_value + column);
        write(reinterpret_cast<Pack<Element, 8>*>(to),
              read(tile.template at<Pack<Element, 8>>(row, column, 0)));
      });
      sync_warp();
    }
    load(slot, step + depth);
  }

  /// Calls `use(element, address)` for each element of the state that exists.
  WF_DEVICE void each_in_memory(State& state, auto* array, const long long* strides,
                                auto use) const {
    if (body.pieces.quotient(piece) >= body.sequences) return;
    array += piece * strides[0] + all.head * strides[1];
    WF_UNROLL for (const auto cell : state.cells()) {
      const int value = first_value + cell.row(warp);
      if (value < body.value_size && cell.column() < body.key_size)
        use(state[cell], array + (cell.column() * strides[2] + value * strides[3]));
    }
  }

  WF_DEVICE void keep_state(const State& state, int step) const {
    if constexpr (Body::writes_states) {
      WF_UNROLL for (int r = 0; r < 2; ++r) {
        const int value = first_value + row_of(warp, r);
        const long long row = span_at(step).first_row(body.value_size) + value;
        state.store_row(r, body.states + row * Body::key_columns,
                        value < body.value_size ? Body::key_columns : 0, [](float x) { return x; });
      }
    }
  }

  WF_DEVICE Operand values_of(Stage& stage) const {
    return MmaSync::load_rows(transposed(stage.values().address().panel(warp / 4)), warp % 4);
  }
  /// Over the values that this warp alone has read.
  WF_DEVICE void put_results(Stage& stage, const Operand& results) const {
    if constexpr (!Body::writes_results) return;
    sync_warp();
    store_transposed(stage.values().panel(warp / 4), warp % 4, results);
  }

  // ---- Steps

  template <class Tile>
  static WF_DEVICE auto by_rows(Tile& tile) {
    return SharedOperand<Tile>::of(tile.address());
  }
  static WF_DEVICE Operand by_columns(const float* factors, auto value) {
    return tile_of<Operand>([&](auto cell) { return at_column(factors, cell) * value(cell); });
  }
  static WF_DEVICE void decay(State& state, const Factors<Body>& by) {
    WF_UNROLL for (const auto cell : state.cells()) state[cell] *=
        Body::by_channel ? at_column(by.whole, cell) : read(by.whole);
  }

  WF_DEVICE void step_forward(State& state, Stage& stage, const Factors<Body>& by, int step) const {
    NarrowState narrow;
    narrow.convert(state);
    SquareSums sums, output;
    Mma::fence(narrow, sums, output);
    if constexpr (delta) Mma::multiply(sums, narrow, by_rows(stage.reads()));
    Mma::commit();
    if constexpr (has_queries) Mma::multiply(output, narrow, by_rows(stage.queries()));
    Mma::commit();
    keep_state(state, step), decay(state, by);
    Operand u = values_of(stage);
    Mma::template wait<1>(sums);

    if constexpr (delta) {
      u = tile_of<Operand>([&](auto cell) {
        return fmaf(at_column(by.read, cell), sums[cell], at_column(by.beta, cell) * u.get(cell));
      });
      Mma::fence(u, sums);
      Mma::multiply(sums, u, by_rows(stage.inverse()));
    }
    Mma::commit(), Mma::template wait<1>(narrow, output);
    if constexpr (has_queries) {
      WF_UNROLL for (const auto cell : output.cells()) output[cell] *= at_column(by.query, cell);
    }
    if constexpr (delta) Mma::wait(u, sums), u.convert(sums);
    Operand written =
        by_columns(by.write, [&](auto cell) { return delta ? sums[cell] : u.get(cell); });

    Mma::fence(u, written, output, state);
    if constexpr (has_queries) Mma::multiply(output, u, by_rows(stage.scores()), true);
    Mma::commit();
    Mma::multiply(state, written, transposed(stage.writes().address()), true);
    Mma::commit();
    Mma::template wait<1>(output);
    put_results(stage, has_queries ? narrowed<Body>(output) : u);
    Mma::wait(u, written, state);
  }

  WF_DEVICE void step_back(State& flow, Stage& stage, const Factors<Body>& by, int step) const {
    NarrowState narrow;
    narrow.convert(flow);
    Operand d_out = values_of(stage);
    SquareSums sums, of_scores;
    Mma::fence(narrow, d_out, sums, of_scores);
    Mma::multiply(sums, narrow, by_rows(stage.writes()));
    Mma::multiply(of_scores, d_out, transposed(stage.scores().address()));
    Mma::commit();
    keep_state(flow, step), decay(flow, by);
    Mma::wait(narrow, d_out, sums, of_scores);

    auto dx = tile_of<Operand>(
        [&](auto cell) { return fmaf(at_column(by.write, cell), sums[cell], of_scores[cell]); });
    d_out = by_columns(by.query, [&](auto cell) { return d_out.get(cell); });
    Mma::fence(dx, d_out, sums, flow);
    if constexpr (delta) Mma::multiply(sums, dx, transposed(stage.inverse().address()));
    Mma::commit();
    Mma::multiply(flow, d_out, transposed(stage.queries().address()), true);
    Mma::commit();
    Operand erased;
    if constexpr (delta) {
      Mma::template wait<1>(dx, sums);
      erased = by_columns(by.read, [&](auto cell) { return sums[cell]; });
      Mma::fence(erased);
      Mma::multiply(flow, erased, transposed(stage.reads().address()), true);
      Mma::commit();
      dx.convert(sums);
    }
    put_results(stage, dx);
    Mma::wait(d_out, flow);
    if constexpr (delta) fence_registers(erased);
  }

  // ---- The loops. The ring is of named barriers, which every GPU has. Each warpgroup waits on its
  // own, so one's arithmetic can drift into the other's products.

  static constexpr int all_threads = threads + 128 * Body::warpgroups;
  static WF_DEVICE int empty(int slot) { return 1 + slot; }
  static WF_DEVICE int full(int slot, int warpgroup) { return 1 + (1 + warpgroup) * depth + slot; }

  WF_DEVICE void move() const {
    constexpr int lead = depth > 1 ? 1 : 0;  // of the step that is handed over
    WF_NO_UNROLL for (int step = 0; step < depth; ++step) load(step, step);
    Cursor<depth> filled, finished;
    WF_NO_UNROLL for (int step = -lead; step < chunks; ++step, filled.advance()) {
      if (step + lead < chunks) {
        wait_for_copy_groups<depth - 1 - lead>();
        if constexpr (Body::warp_specialized) fence_async_proxy();
        WF_UNROLL for (int i = 0; i < Body::warpgroups; ++i)
            arrive_named(full(filled.slot, i), 256);
      }
      if (step < 0) continue;
      sync_named(empty(finished.slot), all_threads);
      recycle(finished.slot, step), finished.advance();
    }
  }

  WF_DEVICE void multiply() const {
    State state{};
    if constexpr (Body::has_first) {
      each_in_memory(state, body.first, body.first_strides,
                     [](float& element, const float* from) { element = read(from); });
    }
    Cursor<depth> at;
    WF_NO_UNROLL for (int step = 0; step < chunks; ++step, at.advance()) {
      sync_named(full(at.slot, warp / 4), 256);
      if constexpr (Body::reverse) {
        step_back(state, shared.stages[at.slot], shared.factors[at.slot], step);
      } else {
        step_forward(state, shared.stages[at.slot], shared.factors[at.slot], step);
      }
      arrive_named(empty(at.slot), all_threads);
    }
    if constexpr (Body::writes_last) {
      each_in_memory(state, body.last, body.last_strides,
                     [](float element, float* to) { write(to, element); });
    }
  }
};

template <class Body>
WF_DEVICE void run_chunk_sweep(const Body& body) {
  // A block's warpgroups share the registers that they start with. If an SM has only two, those are
  // enough without trading.
  constexpr int multipliers = Body::warpgroups * Body::resident;
  constexpr int for_mover = Body::resident > 1 ? 40 : 56,
                for_others = Body::resident > 1 ? 216 : 224;
  if (const unsigned warp = warp_index(); warp < 4) {
    if constexpr (multipliers > 1) give_up_registers<for_mover>();
    ChunkSweep<Body>{body, 0}.move();
  } else {
    if constexpr (multipliers > 1) take_registers<for_others>();
    ChunkSweep<Body>{body, warp - 4}.multiply();
  }
}

}  // namespace wf
