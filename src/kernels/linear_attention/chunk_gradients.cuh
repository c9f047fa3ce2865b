// The gradients of a chunk's queries, keys and gates, from both sweeps' results (see chunk.cuh).
// With R = beta K, and the decay left out:
//
//   dA = tril(dO Uᵀ)            dL = -stril(dX Uᵀ)
//   dQ = dO Sᵀ + dA K           dR = dL K - dX Sᵀ          dK = U dS'ᵀ + dAᵀ Q + dLᵀ R + beta dR
//
// None passes through the inversion. A block is one warpgroup, and takes one panel of a chunk's key
// channels. The values stream past it, 64 at a time.
#pragma once

#include "chunk_decay.cuh"

namespace wf {

template <class Body>
struct ChunkGradients {
  using Mma = MmaOf<Body>;
  using Square = SquareOf<Body>;
  using Operand = SquareOperand<Body>;
  using Decay = ChunkDecay<Body>;
  static constexpr int threads = 128;
  static constexpr bool delta = Body::delta;

  struct Stage {
    Square d_out, u, dx, state, flow;
  };
  /// A term for each token and channel, or their sum for each token.
  using Terms = float[chunk_length][Decay::width];
  /// What takes the stages' place once the values have passed.
  struct Afterwards {
    union {
      struct {
        Square da, dl, queries, keys, reads;  // of one level
      };
      Terms later;
    };
    Decay decay;
    alignas(16) Terms written;
  };
  struct Shared {
    Square queries, keys;
    union {
      Stage stages[2];
      Afterwards then;
    };
    float carried[panel_width];  // for each channel, the sum of S dS'
  };
  static_assert(sizeof(Shared) <= Body::shared_bytes);

  const Body& body;
  const Span span;
  const int panel;
  const int first_channel = panel * panel_width;
  const int matrix = span.batch * body.heads.divisor + span.head;
  const unsigned warp = warp_index();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());

  WF_DEVICE void load(Stage& stage, int first) const {
    if (first >= body.value_size) return commit_copies();
    load_tokens<threads>(stage.d_out, body.d_out, matrix, span, first);
    load_tokens<threads>(stage.u, body.u, matrix, span, first);
    if constexpr (delta) load_tokens<threads>(stage.dx, body.dx, matrix, span, first);
    const auto load_state = [&](Square& to, const auto* from) {
      load_square<threads, Body::key_columns>(to, from, span.first_row(body.value_size) + first,
                                              first_channel, body.value_size - first);
    };
    load_state(stage.state, body.states), load_state(stage.flow, body.flows);
    commit_copies();
  }

  WF_DEVICE Operand rows_of(const Square& tile) const {
    return MmaSync::load_rows(SharedOperand<Square>::of(tile.address()), warp);
  }
  /// Starts `sums = a b`, or `sums += a b`.
  template <bool ATransposed = false>
  WF_DEVICE void multiply(SquareSums& sums, const Square& a, const Square& b, bool accumulate) const {
    const auto left = SharedOperand<Square, ATransposed>::of(a.address());
    Mma::multiply(sums, left.template slice<64>(Mma::first_row(warp)), transposed(b.address()), accumulate);
  }

  /// The products that sum over the values.
  WF_DEVICE void pass_values(SquareSums& da, SquareSums& dl, SquareSums& dq, SquareSums& dr,
                             SquareSums& dk) const {
    RowVector<float> carried = {};
    WF_NO_UNROLL for (int first = 0; first < body.value_size; first += panel_width) {
      Stage& stage = shared.stages[first / panel_width % 2];
      wait_for_copy_groups<1>(), publish_tiles<Body>();
      Mma::fence(da, dq, dk);
      Mma::multiply_rows(da, stage.d_out.address(), warp, stage.u.address(), true);
      multiply(dq, stage.d_out, stage.state, true);
      multiply(dk, stage.u, stage.flow, true);
      if constexpr (delta) {
        Mma::fence(dl, dr);
        Mma::multiply_rows(dl, stage.dx.address(), warp, stage.u.address(), true);
        multiply(dr, stage.dx, stage.state, true);
      }
      Mma::commit();
      if constexpr (Body::writes_d_log_decay) {
        const Operand state = MmaSync::load_rows(transposed(stage.state.address()), warp);
        const Operand flow = MmaSync::load_rows(transposed(stage.flow.address()), warp);
        WF_UNROLL for (const auto cell : SquareSums::cells())
            carried[cell.own_row()] = fmaf(state.get(cell), flow.get(cell), carried[cell.own_row()]);
      }
      Mma::wait(da, dq, dk);
      if constexpr (delta) fence_registers(dl), fence_registers(dr);
      sync_block();
      load(stage, first + 2 * panel_width);
    }
    WF_UNROLL for (int r = 0; r < 2; ++r) {
      const float total = reduce_quad(carried[r], [](float a, float b) { return a + b; });
      if (quad_lane() == 0) write(shared.carried + row_of(warp, r), total);
    }
  }

  /// Adds `by` times what `start` multiplies.
  static WF_DEVICE void add_product(SquareSums& to, const SquareSums& by, auto start) {
    SquareSums product;
    Mma::fence(product), start(product), Mma::commit(), Mma::wait(product);
    WF_UNROLL for (const auto cell : to.cells()) to[cell] = fmaf(by[cell], product[cell], to[cell]);
  }

  /// The products that sum over the chunk's tokens.
  WF_DEVICE void pass_pairs(Operand da, Operand dl, const RowVector<float>& beta,
                            SquareSums& dq, SquareSums& dr, SquareSums& dk) const {
    Afterwards& then = shared.then;
    Level level{0};
    WF_NO_UNROLL for (int i = 0; i < Decay::levels; ++i, level = level.next()) {
      const auto store = [&](Square& to, auto value) {
        store_operand<Body::warp_specialized>(to, warp, tile_of<Operand>(value));
      };
      const auto& decay = then.decay;
      fence_registers(da);  // or it would be kept unpacked
      if constexpr (delta) fence_registers(dl);
      store(then.da, [&](auto cell) { return decay.for_pair(da.get(cell), level, cell, warp); });
      if constexpr (delta)
        store(then.dl, [&](auto cell) { return decay.for_pair(dl.get(cell), level, cell, warp); });
      const SquareSums by = decay.token_factors(level, warp);
      const Operand q = rows_of(shared.queries);
      store(then.queries, [&](auto cell) { return q.get(cell) * by[cell]; });
      const Operand k = rows_of(shared.keys);
      store(then.keys, [&](auto cell) { return k.get(cell) * by[cell]; });
      if constexpr (delta)
        store(then.reads, [&](auto cell) { return k.get(cell) * by[cell] * beta[cell.own_row()]; });
      publish_tiles<Body>();

      add_product(dq, by, [&](auto& sums) { multiply(sums, then.da, then.keys, false); });
      if constexpr (delta)
        add_product(dr, by, [&](auto& sums) { multiply(sums, then.dl, then.keys, false); });
      add_product(dk, by, [&](auto& sums) {
        multiply<true>(sums, then.da, then.queries, false);
        if constexpr (delta) multiply<true>(sums, then.dl, then.reads, true);
      });
      sync_block();
    }
  }

  static WF_DEVICE float sum_row(const SquareSums& terms, int r) {
    return terms.reduce_row(r, [](float a, float b) { return a + b; });
  }

  WF_DEVICE void put(Terms& to, const SquareSums& terms) const {
    if constexpr (Body::by_channel) {
      WF_UNROLL for (const auto pair : terms.pairs()) {
        write(reinterpret_cast<Pack<float, 2>*>(&to[pair.row(warp)][pair.column()]),
              pack<float, 2>({terms[pair], terms[pair.right()]}));
      }
    } else {
      WF_UNROLL for (int r = 0; r < 2; ++r) {
        const float total = sum_row(terms, r);
        if (quad_lane() == 0) write(to[row_of(warp, r)], total);
      }
    }
  }

  /// A token's log decay is in the factors of every later token, and in all that the next state
  /// has. A thread takes a channel, or else a token of the head.
  WF_DEVICE void store_decay_gradient() const {
    const Afterwards& then = shared.then;
    const int own = thread_index(), column = Body::by_channel ? own : 0;
    if (own >= chunk_length) return;
    float total = 0;
    WF_UNROLL for (int i = 0; i < (Body::by_channel ? 1 : panel_width); ++i)
        total += read(shared.carried + column + i);
    total *= fast_exp2(then.decay.log_over(0, chunk_length, column));
    WF_UNROLL_BY(16) for (int row = 0; row < chunk_length; ++row) total += read(&then.written[row][column]);
    const auto store = [&](int row, int place) {
      // Past a reset, what is left is rounding.
      const bool resets = then.decay.log_over(row, row + 1, column) < Decay::reset + 1;
      if (span.first + row >= span.end) return;
      write(span.row(body.d_log_decay, body.d_log_decay_strides, row) + place * body.d_log_decay_strides[3],
            resets ? 0 : total);
    };
    WF_UNROLL_BY(16) for (int row = chunk_length - 1; row >= 0; --row) {
      const float term = read(&then.later[row][column]);
      total += Body::by_channel || row >= own ? term : 0;
      if (Body::by_channel && first_channel + own < body.key_size) store(row, first_channel + own);
    }
    if constexpr (!Body::by_channel) store(own, panel);
  }

  WF_DEVICE void run() const {
    load_tokens<threads>(shared.queries, body.q, body.q_group.quotient(matrix), span, first_channel);
    load_tokens<threads>(shared.keys, body.k, body.k_group.quotient(matrix), span, first_channel);
    load(shared.stages[0], 0), load(shared.stages[1], panel_width);
    RowVector<float> beta = {};
    read_beta(beta, body, span, warp);
    const float scale = scale_of(body);

    SquareSums of_queries{}, of_keys{}, dq{}, dr{}, dk{};
    pass_values(of_queries, of_keys, dq, dr, dk);
    const auto da = tile_of<Operand>([&](auto cell) { return scale * of_queries[cell]; });
    const auto dl = tile_of<Operand>(
        [&](auto cell) { return cell.column() < cell.row(warp) ? -of_keys[cell] : 0; });
    Afterwards& then = shared.then;
    then.decay.add_up(body, span, warp, first_channel);
    sync_block();
    WF_UNROLL for (const auto cell : dq.cells()) {
      const float since = then.decay.since_start(cell, warp);
      dq[cell] *= scale * since, dr[cell] *= -since, dk[cell] *= then.decay.until_end(cell, warp);
    }
    if constexpr (Body::writes_d_log_decay) {
      const Operand k = rows_of(shared.keys);
      put(then.written, tile_of([&](auto cell) { return k.get(cell) * dk[cell]; }));
    }
    pass_pairs(da, dl, beta, dq, dr, dk);

    const Operand q = rows_of(shared.queries), k = rows_of(shared.keys);
    if constexpr (Body::writes_d_log_decay) {
      put(then.later, tile_of([&](auto cell) {
        const float of_key = (delta ? beta[cell.own_row()] * dr[cell] : 0) - dk[cell];
        return fmaf(q.get(cell), dq[cell], k.get(cell) * of_key);
      }));
    }
    if constexpr (Body::writes_d_beta) {
      const auto terms = tile_of([&](auto cell) { return k.get(cell) * dr[cell]; });
      WF_UNROLL for (int r = 0; r < 2; ++r) {
        const float total = sum_row(terms, r);
        const int row = row_of(warp, r);
        if (quad_lane() == 0 && span.first + row < span.end)
          write(span.row(body.d_beta, body.d_beta_strides, row) + panel * body.d_beta_strides[3], total);
      }
    }
    if constexpr (delta) {
      WF_UNROLL for (const auto cell : dk.cells()) dk[cell] = fmaf(beta[cell.own_row()], dr[cell], dk[cell]);
    }
    if constexpr (Body::writes_dq) store_tokens(dq, warp, span, body.dq, body.dq_strides, first_channel, body.key_size);
    if constexpr (Body::writes_dk) store_tokens(dk, warp, span, body.dk, body.dk_strides, first_channel, body.key_size);
    if constexpr (Body::writes_d_log_decay) sync_block(), store_decay_gradient();
  }
};

template <class Body>
WF_DEVICE void run_chunk_gradients(const Body& body) {
  constexpr int panels = KeyRowsOf<Body>::panels;
  const Span span = chunk_at(body, block_index() / panels);
  if (span.first < span.end) ChunkGradients<Body>{body, span, block_index() % panels}.run();
}

}  // namespace wf
