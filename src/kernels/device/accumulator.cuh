// Tiles in registers. Only this file knows which register holds which element.
//
// A warp has 16 rows, in blocks of 8 columns. Each *quad* of four neighbouring lanes shares two
// rows, 8 apart, and a lane has one pair of columns in every block. So lane 6 has rows 1 and 9, and
// columns 4, 5, 12, 13, 20, 21 and so on. wgmma and mma.sync both use this layout.
#pragma once

#include "space.cuh"

namespace wf {

/// A value for each of a thread's two rows.
template <class T>
using RowVector = T[2];

WF_DEVICE unsigned quad_lane() { return lane_index() % 4; }
/// This thread's row `r`, where warps lie one below the other.
WF_DEVICE int row_of(unsigned warp, int r) { return warp * 16 + lane_index() / 4 + 8 * r; }

WF_DEVICE float reduce_quad(float value, auto combine) {
  WF_UNROLL for (int distance = 1; distance < 4; distance *= 2) {
    value = combine(value, shuffle_xor(value, distance));
  }
  return value;
}

/// One of a thread's elements in a tile of so many columns. A pair goes by its left cell. Registers
/// cannot be indexed as a kernel runs, so every loop over cells must be unrolled.
template <int Columns>
struct Cell {
  int index;

  WF_DEVICE int own_row() const { return index / 2 % 2; }  // for a RowVector
  WF_DEVICE int row(unsigned warp) const { return row_of(warp, own_row()); }
  WF_DEVICE int block() const { return index / 4; }
  WF_DEVICE int side() const { return index % 2; }  // in its pair
  WF_DEVICE int column(int from = 0) const { return from + block() * 8 + quad_lane() * 2 + side(); }
  WF_DEVICE Cell right() const { return {index + 1}; }
};

/// For `for` loops.
template <int Columns, int Step>
struct Cells {
  int first, last;
  WF_DEVICE Cells begin() const { return *this; }
  WF_DEVICE int end() const { return last; }
  WF_DEVICE bool operator!=(int end) const { return first < end; }
  WF_DEVICE void operator++() { first += Step; }
  WF_DEVICE Cell<Columns> operator*() const { return {first}; }
};

/// A warp's 16 rows of a matmul's result.
template <int Columns, class T = float>
struct Accumulator {
  static constexpr int count = Columns / 2;
  T values[count];

  static WF_DEVICE Cells<Columns, 1> cells() { return {0, count}; }
  static WF_DEVICE Cells<Columns, 2> pairs() { return {0, count}; }
  static WF_DEVICE Cells<Columns, 1> both(Cell<Columns> at) { return {at.index, at.index + 2}; }
  static WF_DEVICE Cells<Columns, 4> pairs_in_row(int r) { return {2 * r, count}; }

  WF_DEVICE T& operator[](Cell<Columns> cell) { return values[cell.index]; }
  WF_DEVICE T operator[](Cell<Columns> cell) const { return values[cell.index]; }

  /// The `Width` columns from `first` on.
  template <int Width>
  WF_DEVICE Accumulator<Width, T>& slice(int first) {
    static_assert(Columns % Width == 0 && Width % 8 == 0);
    return reinterpret_cast<Accumulator<Width, T>&>(values[first / 2]);
  }

  WF_DEVICE void scale_rows(const RowVector<T>& factors) {
    WF_UNROLL for (const auto cell : cells()) values[cell.index] *= factors[cell.own_row()];
  }

  WF_DEVICE void operator+=(const Accumulator& other) {
    WF_UNROLL for (const auto cell : cells()) values[cell.index] += other[cell];
  }

  /// The whole quad gets the result. Two chains halve the wait.
  WF_DEVICE T reduce_row(int r, auto combine) const {
    T chains[2] = {values[2 * r], values[2 * r + 1]};
    WF_UNROLL for (int i = 4 + 2 * r; i < count; i += 4) {
      WF_UNROLL for (int e = 0; e < 2; ++e) chains[e] = combine(chains[e], values[i + e]);
    }
    return reduce_quad(combine(chains[0], chains[1]), combine);
  }

  /// Writes `change(element)` for the first `size` columns of row `r`, a multiple of 8.
  template <class To>
  WF_DEVICE void store_row(int r, To* row, int size, auto change) const {
    const int quad = quad_lane();
    const auto result = [&](int n, int side) { return change(values[4 * n + 2 * r + side]); };
    WF_UNROLL for (int first = 0; first < Columns / 8; first += 4) {
      if constexpr (sizeof(To) == 4) {
        WF_UNROLL for (int n = first; n < first + 4; ++n) {
          store_pack(row + 8 * n + 2 * quad, Aligned{}, 8 * n < size ? 3 : 0,
                     pack<float, 2>({result(n, 0), result(n, 1)}));
        }
      } else {
        Pack<To, 8> packed;
        WF_UNROLL for (int n = 0; n < 4; ++n) {
          packed.words[n] = Format<To>::encode_pair(result(first + n, 0), result(first + n, 1));
        }
        transpose_quad(packed.words);
        const int column = 8 * (first + quad);
        store_pack(row + column, Aligned{}, column < size ? 0xff : 0, packed);
      }
    }
  }

  /// A quad's lanes, which each hold a pair of four blocks, trade until each holds one whole block.
  static WF_DEVICE void transpose_quad(unsigned (&pairs)[4]) {
    WF_UNROLL for (int distance = 1; distance < 4; distance *= 2) {
      const bool upper = (lane_index() & distance) != 0;
      WF_UNROLL for (int i = 0; i < 4; ++i) {
        if ((i & distance) != 0) continue;
        const unsigned traded = shuffle_xor(upper ? pairs[i] : pairs[i + distance], distance);
        pairs[i] = upper ? traded : pairs[i];
        pairs[i + distance] = upper ? pairs[i + distance] : traded;
      }
    }
  }
};

/// A matmul's left operand, with a pair of 16-bit floats in each register. It lies as an
/// accumulator does, so one matmul's result is the next one's operand.
template <class T, int K>
struct RegisterOperand {
  using Element = T;
  static constexpr int lines = 64, k = K;
  static constexpr bool transposed = false;
  unsigned values[K / 16][4];

  static WF_DEVICE Cells<K, 2> pairs() { return {0, K / 2}; }
  WF_DEVICE unsigned& operator[](Cell<K> at) { return values[at.index / 8][at.index / 2 % 4]; }
  WF_DEVICE unsigned operator[](Cell<K> at) const { return values[at.index / 8][at.index / 2 % 4]; }
  WF_DEVICE float get(Cell<K> cell) const {
    return bit_cast<Pack<T, 2>>((*this)[cell])[cell.side()];
  }
  WF_DEVICE void set(Cell<K> pair, float left, float right) {
    (*this)[pair] = Format<T>::encode_pair(left, right);
  }
  WF_DEVICE void convert(const Accumulator<K>& from) {
    WF_UNROLL for (const auto pair : pairs()) set(pair, from[pair], from[pair.right()]);
  }
  /// Leaves what `convert` lost.
  WF_DEVICE void subtract_from(Accumulator<K>& from) {
    WF_UNROLL for (const auto cell : from.cells()) from[cell] -= get(cell);
  }
  /// What one instruction takes.
  WF_DEVICE auto& at(int step) const { return values[step]; }
};

/// A bit for each cell.
template <int Columns>
struct CellMask {
  static constexpr int count = (Columns / 2 + 31) / 32;
  unsigned words[count] = {};

  WF_DEVICE void set(Cell<Columns> cell) { words[cell.index / 32] |= 1U << cell.index % 32; }
  WF_DEVICE bool has(Cell<Columns> at) const { return words[at.index / 32] >> at.index % 32 & 1; }
  WF_DEVICE void keep_row_if(int r, bool kept) {
    const unsigned others = kept ? ~0U : 0xccccccccU >> 2 * r;
    WF_UNROLL for (unsigned& word : words) word &= others;
  }
  /// Of a tile that starts at column `first`. A block has four bits: left, right, left, right.
  WF_DEVICE void keep_columns_before(int end, int first) {
    const int room = end - Cell<Columns>{0}.column(first);
    WF_UNROLL for (int word = 0; word < count; ++word) {
      const auto before = [&](int column) {
        const int bits = 4 * ((column - 64 * word + 7) >> 3);
        return bits >= 32 ? ~0U : (1U << maximum(bits, 0)) - 1;
      };
      words[word] &= (before(room) & 0x55555555U) | (before(room - 1) & 0xaaaaaaaaU);
    }
  }
};

/// A bit for each cell too, where the bits come eight neighbours at a time: across a row, or `Down`
/// a column. Those eight belong to several lanes. So each lane makes its share of the bytes, four
/// for every 64 columns, and the lanes then trade bits.
template <int Columns, bool Down>
struct TradedMask {
  unsigned words[(Columns + 63) / 64];

  /// `byte(r, column)` starts at that column. It lies in own row `r`, or goes down all the warp's
  /// rows `r`. The column may be past the tile's last.
  WF_DEVICE void fill(auto byte) {
    constexpr int bits = Down ? 1 : 2, apart = Down ? 4 : 1;  // a lane's of a byte; those lanes
    WF_UNROLL for (int first = 0; first < Columns; first += 64) {
      unsigned word = 0;
      WF_UNROLL for (int i = 0; i < (Down || first + 32 < Columns ? 4 : 2); ++i) {
        const int column = Down ? 2 * lane_index() + i / 2 : 8 * quad_lane() + i / 2 * 32;
        word |= byte(i % 2, first + column) << 8 * i;
      }
      // Each byte of those lanes is a square matrix, which this transposes.
      WF_UNROLL for (int shift = bits; shift < 8; shift *= 2) {
        const unsigned low = ~0U / ((1 << shift) + 1), distance = shift / bits * apart;
        const unsigned other = shuffle_xor(word, distance);
        word = (lane_index() & distance) != 0 ? (word & ~low) | (other >> shift & low)
                                              : (word & low) | (other << shift & ~low);
      }
      words[first / 64] = word;
    }
  }

  WF_DEVICE bool has(Cell<Columns> at) const {
    const int block = at.block() % 8;
    const int bit = Down ? 16 * at.side() + block : block / 4 * 16 + block % 4 * 2 + at.side();
    return words[at.block() / 8] >> (8 * at.own_row() + bit) & 1;
  }
};

/// An operand fence for every register of a tile, or of an array.
WF_DEVICE void fence_registers(auto& tile) {
  if constexpr (requires { tile.values; }) {
    fence_registers(tile.values);
  } else if constexpr (requires { *tile; }) {
    WF_UNROLL for (auto& part : tile) fence_registers(part);
  } else {
    fence_operand(tile);
  }
}

}  // namespace wf
