// The gradients of a chunk's queries, keys and gates, from both sweeps' results (see chunk.cuh).
// With the decay left out, and dR for what the keys get by reading:
//
//   dA = tril(dO Uᵀ)        dL = -stril(dV Uᵀ)
//   dQ = dO Sᵀ + dA W       dR = dL W - dV Sᵀ       dW = U dS'ᵀ + dAᵀ Q + dLᵀ K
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
  static constexpr int threads = 128, depth = Body::depth;
  static constexpr bool delta = Body::delta;

  struct Stage {
    Square squares[4 + delta];

    WF_DEVICE Square& d_out() { return squares[0]; }
    WF_DEVICE Square& state() { return squares[1]; }
    WF_DEVICE Square& flow() { return squares[2]; }
    WF_DEVICE Square& u() { return squares[3]; }
    WF_DEVICE Square& dv() { return squares[3 + delta]; }
  };
  /// A term for each token and channel, or their sum for each token.
  using Terms = float[chunk_length][Decay::width];
  /// What takes the stages' place once the values have passed.
  struct Afterwards {
    union {
      Square squares[Body::by_channel ? 5 : 3];  // operands
      Terms later;                               // Q dQ + K dR - W dW
    };
    alignas(16) Terms written;  // the part of W dW that is from the next state
    Decay decay;
  };
  struct Shared {
    Square queries, keys;
    union {
      Stage stages[depth];
      Afterwards then;
    };
    float carried[panel_width];                         // for each channel, the sum of S dS'
    Select<Body::by_channel, char, Decay> early_decay;  // a head's is small enough to find at once
  };
  static_assert(sizeof(Shared) <= Body::shared_bytes);

  const Body& body;
  const Span span;
  const int panel;
  const int first_channel = panel * panel_width;
  const int matrix = span.batch * body.heads.divisor + span.head;
  const unsigned warp = warp_index();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());

  WF_DEVICE Decay& decay() const {
    if constexpr (Body::by_channel) {
      return shared.then.decay;
    } else {
      return shared.early_decay;
    }
  }

  WF_DEVICE void load(Stage& stage, int first) const {
    if (first >= body.value_size) return commit_copies();
    load_tokens<threads>(stage.d_out(), body.d_out, matrix, span, first);
    load_tokens<threads>(stage.u(), body.u, matrix, span, first);
    if constexpr (delta) load_tokens<threads>(stage.dv(), body.dv, matrix, span, first);
    const auto load_state = [&](Square& to, const auto* from) {
      load_square<threads, Body::key_columns>(to, from, span.first_row(body.value_size) + first,
                                              first_channel, body.value_size - first);
    };
    load_state(stage.state(), body.states), load_state(stage.flow(), body.flows);
    commit_copies();
  }

  WF_DEVICE Operand rows_of(const Square& tile) const {
    return MmaSync::load_rows(SharedOperand<Square>::of(tile.address()), warp);
  }
  /// Starts `sums = a b`, or `sums += a b`.
  template <bool ATransposed = false>
  WF_DEVICE void multiply(SquareSums& sums, const Square& a, const Square& b,
                          bool accumulate) const {
    const auto left = SharedOperand<Square, ATransposed>::of(a.address());
    Mma::multiply(sums, left.template slice<64>(Mma::first_row(warp)), transposed(b.address()),
                  accumulate);
  }

  /// The products that sum over the values.
  WF_DEVICE void pass_values(SquareSums& da, SquareSums& dl, SquareSums& dq, SquareSums& dr,
                             SquareSums& dw) const {
    RowVector<float> carried = {};
    WF_NO_UNROLL for (int first = 0; first < body.value_size; first += panel_width) {
      Stage& stage = shared.stages[first / panel_width % depth];
      wait_for_copy_groups<depth - 1>(), publish_tiles<Body>();
      Mma::fence(da, dq, dw);
      Mma::multiply_rows(da, stage.d_out().address(), warp, stage.u().address(), true);
      multiply(dq, stage.d_out(), stage.state(), true);
      multiply(dw, stage.u(), stage.flow(), true);
      if constexpr (delta) {
        Mma::fence(dl, dr);
        Mma::multiply_rows(dl, stage.dv().address(), warp, stage.u().address(), true);
        multiply(dr, stage.dv(), stage.state(), true);
      }
      Mma::commit();
      if constexpr (Body::writes_d_log_decay) {
        const Operand state = MmaSync::load_rows(transposed(stage.state().address()), warp);
        const Operand flow = MmaSync::load_rows(transposed(stage.flow().address()), warp);
        WF_UNROLL for (const auto cell : SquareSums::cells()) carried[cell.own_row()] =
            fmaf(state.get(cell), flow.get(cell), carried[cell.own_row()]);
      }
      Mma::wait(da, dq, dw);
      if constexpr (delta) fence_registers(dl), fence_registers(dr);
      sync_block();
      load(stage, first + depth * panel_width);
    }
    WF_UNROLL for (int r = 0; r < 2; ++r) {
      const float total = reduce_quad(carried[r], [](float a, float b) { return a + b; });
      if (quad_lane() == 0) write(shared.carried + row_of(warp, r), total);
    }
  }

  // The products that sum over the chunk's tokens. They leave out the diagonal.

  WF_DEVICE void store(Square& to, auto value) const {
    store_operand<Body::warp_specialized>(to, warp, tile_of<Operand>(value));
  }

  WF_DEVICE void pass_pairs_by_head(const Operand& da, const Operand& dl,
                                    const RowVector<float>& beta, SquareSums& dq, SquareSums& dr,
                                    SquareSums& dw) const {
    auto& [of_queries, of_reads, writes] = shared.then.squares;
    const SquareSums by = decay().between_tokens(warp, 1);
    store(of_queries, [&](auto cell) { return da.get(cell) * by[cell]; });
    if constexpr (delta) {
      store(of_reads, [&](auto cell) { return dl.get(cell) * by[cell]; });
      const Operand k = rows_of(shared.keys);
      store(writes, [&](auto cell) { return k.get(cell) * beta[cell.own_row()]; });
    }
    publish_tiles<Body>();
    Mma::fence(dq, dw);
    multiply(dq, of_queries, delta ? writes : shared.keys, true);
    multiply<true>(dw, of_queries, shared.queries, true);
    if constexpr (delta) {
      Mma::fence(dr);
      multiply(dr, of_reads, writes, true);
      multiply<true>(dw, of_reads, shared.keys, true);
    }
    Mma::commit(), Mma::wait(dq, dw);
    if constexpr (delta) fence_registers(dr);
    sync_block();
  }

  WF_DEVICE void pass_pairs_by_channel(Operand da, Operand dl, const RowVector<float>& beta,
                                       SquareSums& dq, SquareSums& dr, SquareSums& dw) const {
    auto& [of_queries, of_reads, queries, writes, reads] = shared.then.squares;
    WF_NO_UNROLL for (Level level = decay().base(); level.exists(); level = level.next()) {
      const auto store_level = [&](Square& to, Operand& pairs) {
        fence_registers(pairs);  // or they would be kept unpacked
        store(to, [&](auto cell) {
          const int i = cell.row(warp), j = cell.column();
          return level.has(i, j) && i != j ? pairs.get(cell) : 0;
        });
      };
      store_level(of_queries, da);
      if constexpr (delta) store_level(of_reads, dl);
      SquareSums by = decay().to_middle(level, warp);
      const Operand k = rows_of(shared.keys);
      store(writes, [&](auto cell) { return k.get(cell) * by[cell] * beta[cell.own_row()]; });
      Decay::swap_sides(by, level);
      if constexpr (delta) store(reads, [&](auto cell) { return k.get(cell) * by[cell]; });
      const Operand q = rows_of(shared.queries);
      store(queries, [&](auto cell) { return q.get(cell) * by[cell]; });
      publish_tiles<Body>();

      const auto add = [&](SquareSums& to, auto start) {
        SquareSums product;
        Mma::fence(product), start(product), Mma::commit(), Mma::wait(product);
        WF_UNROLL for (const auto cell : to.cells()) to[cell] =
            fmaf(by[cell], product[cell], to[cell]);
      };
      add(dq, [&](auto& sums) { multiply(sums, of_queries, writes, false); });
      if constexpr (delta) add(dr, [&](auto& sums) { multiply(sums, of_reads, writes, false); });
      Decay::swap_sides(by, level);
      add(dw, [&](auto& sums) {
        multiply<true>(sums, of_queries, queries, false);
        if constexpr (delta) multiply<true>(sums, of_reads, reads, true);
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

  // A token's log decay is in the factors of every later token, and in all that the next state has.

  WF_DEVICE void store_decay_gradient(int row, int column, int place, float total) const {
    // What a reset leaves is rounding.
    const bool resets = decay().log_over(row, row + 1, column) < Decay::reset + 1;
    const auto& strides = body.d_log_decay_strides;
    if (span.first + row < span.end)
      write(span.row(body.d_log_decay, strides, row) + place * strides[3], resets ? 0 : total);
  }

  /// Two lanes take the two halves of a channel's tokens.
  WF_DEVICE void sum_terms_by_channel() const {
    constexpr int count = chunk_length / 2;
    const int column = 16 * warp + lane_index() % 16, first = lane_index() / 16 * count;
    float written = 0, later[count + 1] = {};
    WF_UNROLL for (int i = count - 1; i >= 0; --i) {
      written += read(&shared.then.written[first + i][column]);
      later[i] = later[i + 1] + read(&shared.then.later[first + i][column]);
    }
    const float of_other = shuffle_xor(written + (first > 0 ? later[0] : 0), 16);
    const float total =
        written + of_other +
        read(shared.carried + column) * fast_exp2(decay().log_over(0, chunk_length, column));
    if (first_channel + column >= body.key_size) return;
    WF_UNROLL for (int i = 0; i < count; ++i)
        store_decay_gradient(first + i, column, first_channel + column, total + later[i]);
  }

  /// One warp takes two tokens in each lane, from the last to the first.
  WF_DEVICE void sum_terms_by_head() const {
    if (warp != 0) return;
    const int row = chunk_length - 2 - 2 * lane_index();
    const auto both = [&](const float* terms) { return read(terms + row) + read(terms + row + 1); };
    float total = both(shared.then.written[0]) +
                  both(shared.carried) * fast_exp2(decay().log_over(0, chunk_length));
    WF_UNROLL for (int distance = 1; distance < warp_size; distance *= 2) total +=
        shuffle_xor(total, distance);
    total += sum_of_lanes_below(both(shared.then.later[0]), 1);
    WF_UNROLL for (int i = 1; i >= 0; --i) {
      total += read(shared.then.later[row + i]);
      store_decay_gradient(row + i, 0, panel, total);
    }
  }

  WF_DEVICE void run() const {
    load_tokens<threads>(shared.queries, body.q, body.q_group.quotient(matrix), span,
                         first_channel);
    load_tokens<threads>(shared.keys, body.k, body.k_group.quotient(matrix), span, first_channel);
    WF_UNROLL for (int i = 0; i < depth; ++i) load(shared.stages[i], i * panel_width);
    const RowVector<float> beta = {beta_at(body, span, row_of(warp, 0)),
                                   beta_at(body, span, row_of(warp, 1))};
    const float scale = scale_of(body);
    if constexpr (Body::by_channel) {
      Decay::prefetch(body, span, first_channel);
    } else {
      decay().add_up(body, span, warp, 0);
    }

    SquareSums of_queries{}, of_keys{}, dq{}, dr{}, dw{};
    pass_values(of_queries, of_keys, dq, dr, dw);
    const auto da = tile_of<Operand>([&](auto cell) { return scale * of_queries[cell]; });
    const auto dl = tile_of<Operand>([&](auto cell) { return -of_keys[cell]; });
    RowVector<float> diagonal = {};
    WF_UNROLL for (const auto cell : dq.cells()) {
      if (cell.row(warp) == cell.column()) diagonal[cell.own_row()] = scale * of_queries[cell];
    }
    WF_UNROLL for (float& own : diagonal) own =
        reduce_quad(own, [](float a, float b) { return a + b; });
    Afterwards& then = shared.then;
    if constexpr (Body::by_channel) decay().add_up(body, span, warp, first_channel), sync_block();
    WF_UNROLL for (const auto cell : dq.cells()) {
      const float since = decay().since_start(cell, warp);
      dq[cell] *= scale * since, dr[cell] *= -since, dw[cell] *= decay().until_end(cell, warp);
    }
    if constexpr (Body::writes_d_log_decay) {
      const Operand k = rows_of(shared.keys);
      put(then.written,
          tile_of([&](auto cell) { return k.get(cell) * beta[cell.own_row()] * dw[cell]; }));
    }
    if constexpr (Body::by_channel) {
      pass_pairs_by_channel(da, dl, beta, dq, dr, dw);
    } else {
      pass_pairs_by_head(da, dl, beta, dq, dr, dw);
    }

    const Operand q = rows_of(shared.queries), k = rows_of(shared.keys);
    if constexpr (Body::writes_d_log_decay) {
      put(then.later, tile_of([&](auto cell) {
            const float of_key =
                delta ? fmaf(-beta[cell.own_row()], dw[cell], dr[cell]) : -dw[cell];
            return fmaf(q.get(cell), dq[cell], k.get(cell) * of_key);
          }));
    }
    // The diagonal has no decay. Its terms would cancel, and under a steep decay drown the others.
    WF_UNROLL for (const auto cell : dw.cells()) {
      const int r = cell.own_row();
      dq[cell] = fmaf(diagonal[r] * beta[r], k.get(cell), dq[cell]);
      dw[cell] = fmaf(diagonal[r], q.get(cell), dw[cell]);
    }
    if constexpr (Body::writes_d_beta) {
      const auto terms = tile_of([&](auto cell) { return k.get(cell) * dw[cell]; });
      WF_UNROLL for (int r = 0; r < 2; ++r) {
        const float total = sum_row(terms, r);
        const int row = row_of(warp, r);
        if (quad_lane() == 0 && span.first + row < span.end)
          write(span.row(body.d_beta, body.d_beta_strides, row) + panel * body.d_beta_strides[3],
                total);
      }
    }
    if constexpr (delta) {  // to dK
      WF_UNROLL for (const auto cell : dw.cells()) dw[cell] =
          fmaf(beta[cell.own_row()], dw[cell], dr[cell]);
    }
    if constexpr (Body::writes_dq)
      store_keys(body, narrowed<Body>(dq), shared.queries, warp, span, body.dq, body.dq_strides,
                 first_channel);
    if constexpr (Body::writes_dk)
      store_keys(body, narrowed<Body>(dw), shared.keys, warp, span, body.dk, body.dk_strides,
                 first_channel);
    if constexpr (Body::writes_d_log_decay) {
      sync_block();
      if constexpr (Body::by_channel) {
        sum_terms_by_channel();
      } else {
        sum_terms_by_head();
      }
    }
  }
};

template <class Body>
WF_DEVICE void run_chunk_gradients(const Body& body) {
  constexpr int panels = KeyRowsOf<Body>::panels;
  const Span span = chunk_at(body, block_index() / panels);
  if (span.first < span.end) ChunkGradients<Body>{body, span, block_index() % panels}.run();
}

}  // namespace wf
