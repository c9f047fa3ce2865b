// Linear attention's kernels work on *chunks* of 64 tokens. Rows are a chunk's tokens, and S is the
// state that enters it. A token reads S by its key K, and writes by W = beta K. Q⁺ and K⁺ have the
// decay since the chunk's start, W⁻ that until its end, and e is all of it. A and L are the lower
// triangles of Q Wᵀ and K Wᵀ, with the decay between each pair of tokens, and L has no diagonal.
// With T = (I + L)⁻¹:
//
//   U = T (V - K⁺ S)        O = Q⁺ S + A U        S' = e S + W⁻ᵀ U
//
// Without beta, U is V. Only S needs the chunks in order, so there are three kernels:
// chunk_pairs.cuh makes A and T, chunk_sweep.cuh carries S or its gradient along a sequence, and
// chunk_gradients.cuh finds the tokens' gradients from both.
#pragma once

#include "copy_loader.cuh"
#include "mma_sync.cuh"

namespace wf {

constexpr int chunk_length = 64;

template <class Body>
using SquareOf = SharedTile<typename Body::Element, chunk_length, panel_width>;
template <class Body>
using KeyRowsOf = SharedTile<typename Body::Element, chunk_length, Body::key_columns>;
template <class Body>
using SquareOperand = RegisterOperand<typename Body::Element, panel_width>;
using SquareSums = Accumulator<panel_width>;

/// What a sweep multiplies a chunk's tokens by. A decay for each channel is in the tiles instead.
template <class Body>
struct alignas(16) Factors {
  float query[chunk_length];                              // scale Q⁺ / Q
  float read[chunk_length];                               // -K⁺ / K
  float write[chunk_length];                              // W⁻ / K
  float whole[Body::by_channel ? Body::key_columns : 4];  // e
};

/// One head's tokens, from a chunk's first to the end of their sequence.
struct Span {
  int batch, head;
  int first, end;
  int loaded_end;  // the tokens after the last packed sequence count as zeros
  int chunk;       // its place in the arrays that have an entry for each chunk of each head

  WF_DEVICE int loaded() const { return loaded_end - first; }
  WF_DEVICE int chunks() const { return (end - first + chunk_length - 1) / chunk_length; }
  WF_DEVICE Span after(int count, int heads) const {
    return {batch, head, first + count * chunk_length, end, loaded_end, chunk + count * heads};
  }
  /// In an array with so many rows for each chunk.
  WF_DEVICE long long first_row(long long rows) const { return chunk * rows; }
  /// In an array of [batch, heads, tokens, columns].
  template <class T>
  WF_DEVICE T* row(T* array, const long long* strides, int number) const {
    return array + (batch * strides[0] + head * strides[1] + (first + number) * strides[2]);
  }
};

/// Every packed sequence starts a chunk. Sequence s starts s chunks later than the one that holds
/// its first token would, which leaves room for all.
template <class Body>
WF_DEVICE Span sequence_at(const Body& body, int number, int head) {
  const int heads = body.heads.divisor;
  if constexpr (Body::packed) {
    const auto end_of = [&](int s) {
      return s < 0 ? 0 : s < body.sequences ? maximum(read(body.ends + s), 0) : body.length;
    };
    const int first = end_of(number - 1), end = maximum(first, end_of(number));
    const int chunk = (first / chunk_length + number) * heads + head;
    return {0, head, first, end, number < body.sequences ? end : 0, chunk};
  } else {
    return {number, head, 0, body.length, body.length, number * body.chunks.divisor * heads + head};
  }
}

/// It may have no tokens.
template <class Body>
WF_DEVICE Span chunk_at(const Body& body, int chunk) {
  const int slot = body.heads.quotient(chunk), head = body.heads.remainder(chunk);
  int owner = Body::packed ? 0 : body.chunks.quotient(slot);
  WF_NO_UNROLL for (int last = body.sequences; Body::packed && owner < last;) {
    const int middle = (owner + last + 1) / 2;
    const bool has_begun = sequence_at(body, middle, head).chunk <= chunk;
    owner = has_begun ? middle : owner, last = has_begun ? last : middle - 1;
  }
  const Span all = sequence_at(body, owner, head);
  return all.after(slot - body.heads.quotient(all.chunk), body.heads.divisor);
}

/// Starts loading a chunk of one of an array's matrices, from `column` on.
template <int Threads, class Tile>
WF_DEVICE void load_tokens(Tile& tile, const auto& from, int matrix, const Span& span,
                           int column = 0) {
  using Loader = CopyLoader<Threads>;
  auto map = from.map;
  map.rows = span.loaded_end;
  const unsigned byte = 2 * column + Loader::first_byte();
  const char* source =
      Loader::address(map, from.corner(0, span.first + Loader::first_row(), matrix), byte);
  Loader::template load_rows<Tile::rows, Tile::panels>(tile, 0, map, source, byte, span.first, 0);
}

/// The same for a square of a dense array that a kernel here has made, of which so many rows exist.
template <int Threads, int Columns = panel_width, class T>
WF_DEVICE void load_square(SharedTile<T, chunk_length, panel_width>& tile, const T* array,
                           long long first_row, int column = 0, int rows = chunk_length) {
  using Loader = CopyLoader<Threads>;
  const T* from =
      array + (first_row + Loader::first_row()) * Columns + (column + Loader::first_byte() / 2);
  Loader::template each_row<chunk_length>([&](int row, int i) {
    copy_or_clear<16>(tile.bytes + swizzled(row, Loader::first_byte()),
                      from + i * Loader::rows_at_once * Columns, row < rows);
  });
}

/// Once all threads have called this, the tensor cores see what they wrote to shared memory.
template <class Body>
WF_DEVICE void publish_tiles() {
  if constexpr (Body::warp_specialized) fence_async_proxy();
  sync_block();
}

/// Writes the rows that a warp has put in a tile, in whole lines. `row_at` gives each one's
/// address, and only the first so many rows and columns exist, in whole vectors.
template <class Square>
WF_DEVICE void store_rows(Square& from, unsigned warp, auto row_at, int rows = chunk_length,
                          int columns = panel_width) {
  using Vector = Pack<typename Square::Element, 8>;
  sync_warp();
  WF_UNROLL for (int i = 0; i < 4; ++i) {
    const int row = 16 * warp + 4 * i + lane_index() / 8, column = lane_index() % 8 * 8;
    const Vector vector = read(from.template at<Vector>(row, 0, column));
    if (row < rows && column < columns)
      write(reinterpret_cast<Vector*>(row_at(row) + column), vector);
  }
}

/// A panel of key channels to an array of tokens, by way of a tile.
template <class Body>
WF_DEVICE void store_keys(const Body& body, const SquareOperand<Body>& from,
                          SquareOf<Body>& through, unsigned warp, const Span& span, auto* array,
                          const long long* strides, int first) {
  auto* start = span.row(array, strides, 0) + first;
  sync_warp(), store_operand<Body::warp_specialized>(through, warp, from);
  store_rows(
      through, warp, [&](int row) { return start + row * strides[2]; }, span.end - span.first,
      body.key_size - first);
}

/// The tile of `value(cell)`.
template <class Tile = SquareSums>
WF_DEVICE Tile tile_of(auto value) {
  Tile tile;
  if constexpr (requires { tile.cells(); }) {
    WF_UNROLL for (const auto cell : tile.cells()) tile[cell] = value(cell);
  } else {
    WF_UNROLL for (const auto pair : tile.pairs()) tile.set(pair, value(pair), value(pair.right()));
  }
  return tile;
}

template <class Body>
WF_DEVICE SquareOperand<Body> narrowed(const SquareSums& sums) {
  return tile_of<SquareOperand<Body>>([&](auto cell) { return sums[cell]; });
}
template <class Operand>
WF_DEVICE Operand times(const Operand& rows, const SquareSums& factors) {
  return tile_of<Operand>([&](auto cell) { return rows.get(cell) * factors[cell]; });
}

/// Of floats in shared memory, one for each column. Both of a pair share a load.
template <int Columns>
WF_DEVICE float at_column(const float* row, Cell<Columns> cell) {
  return read(
      reinterpret_cast<const Pack<float, 2>*>(row + cell.column() - cell.side()))[cell.side()];
}

}  // namespace wf
