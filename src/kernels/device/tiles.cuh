// Tiles in shared memory, and Hopper's ways to fill and to multiply them. Those of other GPUs are
// in copy_loader.cuh and mma_sync.cuh.
#pragma once

#include "accumulator.cuh"
#include "im2col.cuh"

namespace wf {

/// Every row of a tile in shared memory is 128 bytes, or 64 16-bit elements. A wider tile is
/// several panels, one after the other.
constexpr int panel_width = 64;
constexpr int panel_row_bytes = 128;

/// Where a byte of a row lies in its panel. See `tma_load`.
WF_DEVICE unsigned swizzled(unsigned row, unsigned byte) {
  return row * panel_row_bytes + (byte ^ row % 8 * 16);
}

template <class T, int Rows, int Columns>
struct SharedTile;

/// Where a tile lies, in the 32 bits by which tensor cores address shared memory.
template <class Tile>
struct TileAddress {
  unsigned value;
  /// Each panel's rows follow those of the one before.
  WF_DEVICE TileAddress after_rows(unsigned rows) const { return {value + rows * panel_row_bytes}; }
  WF_DEVICE auto panel(int number) const {
    return TileAddress<typename Tile::Panel>{after_rows(number * Tile::rows).value};
  }
  /// One of so many tiles that lie side by side in this one, each in whole panels.
  template <int Count>
  WF_DEVICE auto piece(int number) const {
    using Piece = SharedTile<typename Tile::Element, Tile::rows, Tile::columns / Count>;
    return TileAddress<Piece>{value + number * int{sizeof(Piece)}};
  }
  /// The tile that follows so many of these.
  template <class Next>
  WF_DEVICE TileAddress<Next> then(int count = 1) const {
    return {value + count * int{sizeof(Tile)}};
  }
};

template <class T, int Rows, int Columns>
struct SharedTile {
  using Element = T;
  static constexpr int rows = Rows, columns = Columns;
  static constexpr int panel_columns = panel_row_bytes / sizeof(T);
  static constexpr int panels = (Columns + panel_columns - 1) / panel_columns;
  static constexpr int panel_bytes = Rows * panel_row_bytes;
  using Panel = SharedTile<T, Rows, panel_columns>;
  char bytes[panels * panel_bytes];

  WF_DEVICE TileAddress<SharedTile> address() const { return {shared_address(bytes)}; }
  WF_DEVICE Panel& panel(int number) { return reinterpret_cast<Panel*>(bytes)[number]; }
  /// The place of `column + further`. The constant `column` alone picks the panel.
  template <class As>
  WF_DEVICE As* at(unsigned row, unsigned column, unsigned further) {
    const unsigned byte = (further + column % panel_columns) * int{sizeof(T)};
    char* panel = bytes + column / panel_columns * panel_bytes;
    return reinterpret_cast<As*>(panel + swizzled(row, byte));
  }
};

/// To a warp's 16 rows of the tile.
template <bool HasStmatrix, class T, int Rows, int Columns>
WF_DEVICE void store_operand(SharedTile<T, Rows, Columns>& to, unsigned warp,
                             const RegisterOperand<T, Columns>& from) {
  if constexpr (HasStmatrix) {
    const unsigned own = swizzled(16 * warp + lane_index() % 16, lane_index() / 16 * 16);
    WF_UNROLL for (int step = 0; step < Columns / 16; ++step) {
      store_matrices(to.address().panel(step / 4).value + (own ^ step % 4 * 32), from.at(step));
    }
  } else {
    WF_UNROLL for (const auto pair : from.pairs()) {
      write(to.template at<unsigned>(pair.row(warp), 8 * pair.block(), 2 * quad_lane()),
            from[pair]);
    }
  }
}

/// To a warp's 16 columns of a panel.
template <class T, int Rows>
WF_DEVICE void store_transposed(SharedTile<T, Rows, panel_width>& to, unsigned warp,
                                const RegisterOperand<T, Rows>& from) {
  WF_UNROLL for (const auto cell : Accumulator<Rows>::cells()) {
    char* place = to.bytes + swizzled(cell.column() - 8 * cell.block(), 2 * cell.row(warp));
    write(reinterpret_cast<unsigned short*>(place + 8 * cell.block() * panel_row_bytes),
          bit_cast<Pack<T, 2>>(from[cell]).bits(cell.side()));
  }
}

/// A `SharedTile` as a matmul's operand. Its *lines* are the rows of A, or the columns of B. They
/// are the tile's rows (K-major) or, if `Transposed`, its columns (MN-major).
template <class Tile, bool Transposed = false,
          int Lines = Transposed ? Tile::panels * Tile::panel_columns : Tile::rows>
struct SharedOperand {
  using Element = typename Tile::Element;
  static constexpr int lines = Lines, k = Transposed ? Tile::rows : Tile::columns;
  static constexpr bool transposed = Transposed;
  static_assert(sizeof(Element) == 2 || (sizeof(Element) == 1 && !Transposed));
  unsigned start;  // in units of 16 bytes

  static WF_DEVICE SharedOperand of(TileAddress<Tile> tile) { return {tile.value >> 4 & 0x3fff}; }
  /// So many lines from `first` on. That is a multiple of 64; or, for mma.sync, of the power of two
  /// that holds the lines.
  template <int Count>
  WF_DEVICE SharedOperand<Tile, Transposed, Count> slice(unsigned first) const {
    return {after(Transposed ? first / 64 * Tile::panel_bytes + first % 64 * 2
                             : first * panel_row_bytes)
                .start};
  }
  /// The like tile that lies so many bytes further on.
  WF_DEVICE SharedOperand after(int bytes) const { return {start + (bytes >> 4)}; }

  /// An address for ldmatrix, `offset` into the 16 rows of 32 bytes that hold 16 lines from `first`
  /// on and the `step`th 32 bytes of k. The swizzle makes a move along a row an exclusive or.
  WF_DEVICE unsigned place(int first, int step, unsigned offset) const {
    const int row = Transposed ? 16 * step : first, byte = Transposed ? 2 * first : 32 * step;
    const unsigned in_row = Transposed ? start % 8 * 16 : 0;
    return (offset ^ in_row ^ byte % panel_row_bytes) + (16 * start - in_row) +
           (row * panel_row_bytes + byte / panel_row_bytes * Tile::panel_bytes);
  }

  /// wgmma's descriptor for the `step`th 32 bytes of k.
  WF_DEVICE Descriptor at(int step) const {
    const int offset =
        Transposed ? step * 16 * panel_row_bytes : step / 4 * Tile::panel_bytes + step % 4 * 32;
    // In units of 16 bytes: the start, the distance between panels, and that between eight rows.
    const unsigned low = after(offset).start + (Transposed ? Tile::panel_bytes << 12 : 1 << 16);
    constexpr Descriptor swizzled_rows = 1U << 30 | 8 * panel_row_bytes >> 4;
    return swizzled_rows << 32 | low;
  }
};

template <class Tile>
WF_DEVICE auto transposed(TileAddress<Tile> tile) {
  return SharedOperand<Tile, true>::of(tile);
}

/// Of an operand, or of an array of them.
template <class Operand>
typename Operand::Element element_of(const Operand&);
template <class Operand>
typename Operand::Element element_of(const Operand*);
template <class Operand>
using ElementOf = decltype(element_of(*static_cast<Operand*>(nullptr)));

/// Hopper's matrix instruction: four warps multiply a *slab* of 64 rows together, and do not wait.
struct Wgmma {
  /// Each warp names the start of the slab as its A, and the instruction finds its 16 rows.
  static WF_DEVICE int first_row(unsigned) { return 0; }

  static WF_DEVICE void fence(auto&... tiles) { (fence_registers(tiles), ...), wgmma_fence(); }
  static WF_DEVICE void commit() { wgmma_commit(); }
  /// Until at most `Pending` of the committed groups are unfinished.
  template <int Pending = 0>
  static WF_DEVICE void wait(auto&... tiles) {
    wgmma_wait<Pending>(), (fence_registers(tiles), ...);
  }

  /// One of the instructions of `multiply`, for a skeleton that puts others between them.
  template <int Columns, class Sum, class A, class B>
  static WF_DEVICE void multiply_step(Accumulator<Columns, Sum>& result, const A& a, const B& b,
                                      int step, bool accumulate) {
    constexpr MmaType a_type = Format<typename A::Element>::mma_type;
    constexpr MmaType b_type = Format<typename B::Element>::mma_type;
    static_assert(A::lines == 64 && A::k == B::k && B::lines == Columns, "the shapes differ");
    wgmma<a_type, b_type, A::transposed, B::transposed>(result.values, a.at(step), b.at(step),
                                                        accumulate || step > 0);
  }
};

/// Skeletons reach the tensor cores only by `fence`, `multiply`, `commit` and `wait`, in that
/// order. The first and the last take the tiles of registers that the instructions touch.
template <class Instruction>
struct Mma : Instruction {
  template <class Operand>
  static constexpr int steps = Operand::k * sizeof(typename Operand::Element) / 32;

  /// Starts `result = a b`, or `result += a b`.
  template <class B>
  static WF_DEVICE void multiply(auto& result, const auto& a, const B& b, bool accumulate = false) {
    WF_UNROLL for (int i = 0; i < steps<B>; ++i)
        Instruction::multiply_step(result, a, b, i, accumulate);
  }
  /// Starts `result = a b^T`, for the rows of `a` that are the warp's. The steps before
  /// `first_step` have been started.
  template <class A, class B>
  static WF_DEVICE void multiply_rows(auto& result, TileAddress<A> a, unsigned warp,
                                      TileAddress<B> b, bool accumulate = false,
                                      int first_step = 0) {
    const auto rows = a.after_rows(warp / 4 * 64 + Instruction::first_row(warp));
    WF_UNROLL for (int i = first_step; i < steps<SharedOperand<B>>; ++i) {
      Instruction::multiply_step(result, SharedOperand<A, false, 64>::of(rows),
                                 SharedOperand<B>::of(b), i, accumulate);
    }
  }
};

/// A float32 is the sum of three bfloat16 *pieces*. Piece i times piece j is about 2^(-8 (i + j))
/// of the whole, and this calls `use(i, j, follows_another)` for those that float32 would show.
/// Tensor cores truncate their sums, so the smallest come first: 02, 11, 20, 01, 10, 00.
template <int Pieces>
WF_DEVICE void each_pair_of_pieces(auto use) {
  WF_UNROLL for (int order = Pieces - 1; order >= 0; --order) {
    WF_UNROLL for (int i = 0; i <= order; ++i) use(i, order - i, order < Pieces - 1 || i > 0);
  }
}

/// A batch of matrices in global memory. Its batch has two axes, and either may be broadcast.
template <class Map>
struct Tiled {
  Map map;
  Divider<int> inner_batch;
  int last_inner;  // zero if broadcast
  int last_outer;

  /// Of a box in matrix `batch`, at `x` along its contiguous axis and `y` along the other.
  WF_DEVICE Corner corner(int x, int y, int batch) const {
    return {x, y, minimum(inner_batch.remainder(batch), last_inner),
            minimum(inner_batch.quotient(batch), last_outer)};
  }
};

using TmaTiled = Tiled<TensorMap>;

/// Hopper's loader. One thread starts a load, whose bytes are counted on the barrier `landed`.
struct TmaLoader {
  /// One box of so many rows, to a tile's from `row` on, where each panel's follow the last one's.
  template <int Rows>
  static WF_DEVICE void load_box(auto& tile, int row, const TmaTiled& from, Corner at,
                                 Barrier* landed, bool once = false) {
    tma_load(tile.bytes + row * panel_row_bytes, from.map, at, landed, once);
  }
  static WF_DEVICE void multicast(auto& tile, int row, const TmaTiled& from, Corner at,
                                  Barrier* landed) {
    tma_load_multicast(tile.bytes + row * panel_row_bytes, from.map, at, landed);
  }
  /// The same two for patches, which are never read only once.
  template <int Rows, int Rank>
  static WF_DEVICE void load_box(auto& tile, int row, const Im2col<TensorMap, Rank>& from,
                                 Corner at, Barrier* landed, bool) {
    tma_load_im2col<false>(tile.bytes + row * panel_row_bytes, from.map, from.locate(at), landed);
  }
  template <int Rank>
  static WF_DEVICE void multicast(auto& tile, int row, const Im2col<TensorMap, Rank>& from,
                                  Corner at, Barrier* landed) {
    tma_load_im2col<true>(tile.bytes + row * panel_row_bytes, from.map, from.locate(at), landed);
  }
  /// A box for each panel, from row `y` of a matrix to row `row` of the tile.
  template <class Tile>
  static WF_DEVICE void load(Tile& tile, int row, const TmaTiled& from, int y, int matrix,
                             Barrier* landed) {
    Corner at = from.corner(0, y, matrix);
    WF_UNROLL for (int panel = 0; panel < Tile::panels; ++panel, at.x += Tile::panel_columns) {
      tma_load(tile.bytes + panel * Tile::panel_bytes + row * panel_row_bytes, from.map, at,
               landed);
    }
  }
};

/// Grouped rasterisation: it numbers a grid's tiles down a band a few rows high, then across it,
/// then down the next. Those in flight together then share what they read in L2.
struct BandOrder {
  Divider<int> band_cells;
  Divider<int> height;
  Divider<int> last_height;
  int whole_bands;

  struct Place {
    int down, across;
  };
  WF_DEVICE Place place(int number) const {
    const int band = band_cells.quotient(number);
    const int in_band = band_cells.remainder(number);
    const Divider<int>& rows = band < whole_bands ? height : last_height;
    return {band * height.divisor + rows.remainder(in_band), rows.quotient(in_band)};
  }
};

}  // namespace wf
