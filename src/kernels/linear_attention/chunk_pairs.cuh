// What a chunk needs that no state enters: A, T and its factors (see chunk.cuh). A block is one
// warpgroup and takes one chunk, and an SM holds several, so one's loads hide behind another's
// math.
#pragma once

#include "chunk_decay.cuh"

namespace wf {

template <class Body>
struct ChunkPairs {
  using Mma = MmaOf<Body>;
  using Square = SquareOf<Body>;
  using Operand = SquareOperand<Body>;
  static constexpr int threads = 128;

  struct Shared {
    KeyRowsOf<Body> queries, keys;
    Square scores, spare;
    ChunkDecay<Body> decay;
    float beta[chunk_length];
  };
  static_assert(sizeof(Shared) <= Body::shared_bytes);
  static_assert(sizeof(Factors<Body>) == Body::factor_bytes);

  const Body& body;
  const Span span;
  const unsigned warp = warp_index();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  Factors<Body>& factors = reinterpret_cast<Factors<Body>*>(body.factors)[span.chunk];

  WF_DEVICE void store(Square& to, const Operand& from) const {
    store_operand<Body::warp_specialized>(to, warp, from);
  }

  WF_DEVICE void multiply_by_head(SquareSums& scores, SquareSums& lower) const {
    shared.decay.add_up(body, span, warp, 0);
    wait_for_copies(), publish_tiles<Body>();
    const auto keys = shared.keys.address();
    Mma::fence(scores, lower);
    Mma::multiply_rows(scores, shared.queries.address(), warp, keys);
    if constexpr (Body::delta) Mma::multiply_rows(lower, keys, warp, keys);
    Mma::commit(), Mma::wait(scores, lower);
    const SquareSums by = shared.decay.between_tokens(warp, 0);
    WF_UNROLL for (const auto cell : by.cells()) scores[cell] *= by[cell], lower[cell] *= by[cell];
  }

  /// Adds one panel of channels, and writes its part of Q⁺, K⁺, W⁻ / beta and e.
  WF_DEVICE void add_channels(SquareSums& scores, SquareSums& lower, int panel) const {
    const auto& decay = shared.decay;
    const int first = panel * panel_width;
    decay.prefetch(body, span, first + panel_width);
    shared.decay.add_up(body, span, warp, first);
    wait_for_copies(), sync_block();
    auto q =
        MmaSync::load_rows(SharedOperand<Square>::of(shared.queries.address().panel(panel)), warp);
    auto k =
        MmaSync::load_rows(SharedOperand<Square>::of(shared.keys.address().panel(panel)), warp);
    const auto keep = [&](auto* array, const Operand& rows) {  // all three have the same strides
      store_keys(body, rows, shared.spare, warp, span, array, body.writes_strides, first);
    };
    const auto since = tile_of([&](auto cell) { return decay.since_start(cell, warp); });
    if constexpr (Body::writes_queries) keep(body.queries, times(q, since));
    if constexpr (Body::writes_reads) keep(body.reads, times(k, since));
    keep(body.writes, times(k, tile_of([&](auto cell) { return decay.until_end(cell, warp); })));
    if (const int column = thread_index(); column < panel_width)
      write(factors.whole + first + column, fast_exp2(decay.log_over(0, chunk_length, column)));
    sync_warp();

    WF_NO_UNROLL for (Level level = decay.base(); level.exists(); level = level.next()) {
      fence_registers(q), fence_registers(k);  // or they would be kept unpacked
      SquareSums by = decay.to_middle(level, warp);
      store(shared.spare, times(k, by));
      decay.swap_sides(by, level);
      Operand queries = times(q, by), keys = times(k, by);
      publish_tiles<Body>();
      const auto add = [&](SquareSums& to, Operand& rows) {
        SquareSums product;
        Mma::fence(rows, product);
        Mma::multiply(product, rows, SharedOperand<Square>::of(shared.spare.address()));
        Mma::commit(), Mma::wait(rows, product);
        WF_UNROLL for (const auto cell : to.cells()) {
          if (level.has(cell.row(warp), cell.column())) to[cell] += product[cell];
        }
      };
      add(scores, queries);
      if constexpr (Body::delta) add(lower, keys);
      sync_block();
    }
  }

  // If T inverts the blocks on the diagonal of I - N, then T + T N' T inverts those of twice the
  // size, where N' is that level of N. That is substitution by blocks. A series in the powers of N
  // would take fewer products, and overflow with repeated keys.

  /// The warp's own block of 16, in registers. It keeps the transpose too, as its right operand.
  WF_DEVICE Accumulator<16> invert_own_block() const {
    using Block = RegisterOperand<typename Body::Element, 16>;
    Block n_transposed, t, t_transposed;
    const auto rows = transposed(shared.spare.address().after_rows(16 * warp));
    MmaSync::load<true>(n_transposed.values[0], rows.template slice<16>(16 * warp), 0, 0);
    auto inverse = tile_of<Accumulator<16>>([](auto cell) { return cell.row(0) == cell.column(); });
    auto transpose = inverse;
    WF_UNROLL for (int half = 1; half < 16; half *= 2) {
      t.convert(inverse), t_transposed.convert(transpose);
      Accumulator<16> product{};
      MmaSync::add_by_rows(product, t, n_transposed);
      const auto level = tile_of<Block>([&](auto cell) {
        return Level{half}.has(cell.row(0), cell.column()) ? product[cell] : 0;
      });
      MmaSync::add_by_rows(inverse, level, t_transposed);
      if (half < 8) MmaSync::add_by_rows(transpose, t_transposed, level);
    }
    return inverse;
  }

  /// No level has the diagonal, so that of `n` does not count.
  WF_DEVICE SquareSums invert(const Operand& n) const {
    sync_warp(), store(shared.spare, n), sync_block();
    const Accumulator<16> own = invert_own_block();
    auto inverse = tile_of(
        [&](auto cell) { return cell.block() / 2 == warp ? own[{cell.index % own.count}] : 0; });
    WF_UNROLL for (int half = 16; half < chunk_length; half *= 2) {
      Square& tile = (half == 16 ? shared.queries : shared.keys).panel(0);
      Operand left = narrowed<Body>(inverse);
      store(tile, left);
      publish_tiles<Body>();
      SquareSums product;
      Mma::fence(left, product);
      Mma::multiply(product, left, transposed(shared.spare.address()));
      Mma::commit(), Mma::wait(left, product);
      left = tile_of<Operand>([&](auto cell) {
        return Level{half}.has(16 * warp, 8 * cell.block()) ? product[cell] : 0;
      });
      Mma::fence(left, inverse);
      Mma::multiply(inverse, left, transposed(tile.address()), true);
      Mma::commit(), Mma::wait(left, inverse);
    }
    return inverse;
  }

  WF_DEVICE void store_square(auto* squares, Square& from) const {
    auto* first = squares + span.first_row(chunk_length) * chunk_length;
    store_rows(from, warp, [&](int row) { return first + row * chunk_length; });
  }

  WF_DEVICE void run() const {
    const int matrix = span.batch * body.heads.divisor + span.head;
    load_tokens<threads>(shared.queries, body.q, body.q_group.quotient(matrix), span);
    load_tokens<threads>(shared.keys, body.k, body.k_group.quotient(matrix), span);
    // The last two warps take a token each, since the first may be adding up the decay.
    const int token = thread_index() - chunk_length;
    const float beta = token >= 0 ? beta_at(body, span, token) : 0;
    if (Body::delta && token >= 0) write(shared.beta + token, beta);
    const float scale = scale_of(body);

    SquareSums scores{}, lower{};
    if constexpr (Body::by_channel) {
      WF_NO_UNROLL for (int panel = 0; panel < KeyRowsOf<Body>::panels; ++panel)
          add_channels(scores, lower, panel);
    } else {
      multiply_by_head(scores, lower);
    }
    const auto written = [&](const SquareSums& pairs, float factor) {
      return tile_of<Operand>([&](auto cell) {
        return pairs[cell] * (Body::delta ? factor * at_column(shared.beta, cell) : factor);
      });
    };
    // Global stores come last, since the fence before a product would wait for them.
    store(shared.scores, written(scores, scale));
    if constexpr (Body::delta) {
      store(shared.queries.panel(0), narrowed<Body>(invert(written(lower, -1))));
      store_square(body.inverse, shared.queries.panel(0));
    }
    if constexpr (Body::writes_scores) store_square(body.scores, shared.scores);
    if (token >= 0) {
      const auto over = [&](int first, int end) {
        return Body::by_channel ? 1 : fast_exp2(shared.decay.log_over(first, end));
      };
      write(factors.query + token, scale * over(0, token + 1));
      write(factors.read + token, -over(0, token + 1));
      write(factors.write + token, beta * over(token + 1, chunk_length));
      if (!Body::by_channel && token == 0) write(factors.whole, over(0, chunk_length));
    }
  }
};

template <class Body>
WF_DEVICE void run_chunk_pairs(const Body& body) {
  const Span span = chunk_at(body, block_index());
  if (span.first < span.end) ChunkPairs<Body>{body, span}.run();
}

}  // namespace wf
