// Runs the user's code on a tile of a product.
//
// Tensor cores leave each thread pairs of columns. A warp passes them through shared memory, a
// chunk at a time, and takes them back as packs of neighbours. So an epilogue is an ordinary body,
// with 16-byte accesses to any array.
//
// A reduction runs along the columns, and leaves each tile's totals for a later launch to merge.
#pragma once

#include "reductions.cuh"
#include "space.cuh"

namespace wf {

struct TilePlace {
  int matrix;  // in the batch
  int row;
  int column;
  int end_row;  // of the matrix, or of the group
};

struct alignas(16) Chunk {
  static constexpr int rows = 16;
  static constexpr int columns = 32;
  float values[592];

  /// The two halves of every eight columns lie apart, and pairs of rows are padded. Then neither
  /// writes nor reads share banks, and all of a thread's addresses differ by constants.
  static WF_DEVICE int offset(unsigned row, unsigned column) {
    return column / 4 % 2 * 296 + row / 2 * 36 + row % 2 * 16 + column / 8 * 4 + column % 4;
  }

  /// Writes chunk `number`, which is among First..End-1. Registers cannot be indexed as a kernel
  /// runs, so unless `number` is a constant, this branches to code that names them.
  template <int First, int End>
  WF_DEVICE void fill(const auto* sums, int number) {
    if constexpr (End - First > 1) {
      constexpr int middle = (First + End) / 2;
      number < middle ? fill<First, middle>(sums, number) : fill<middle, End>(sums, number);
    } else {
      float* first = values + offset(lane_index() / 4, lane_index() % 4 * 2);
      WF_UNROLL for (int i = 0; i < 16; i += 2) {
        const auto* pair = sums + First * 16 + i;
        float* to = first + offset(i % 4 * 4, i / 4 * 8);
        write(reinterpret_cast<Pack<float, 2>*>(to),
              pack<float, 2>({bit_cast<float>(pair[0]), bit_cast<float>(pair[1])}));
      }
    }
  }

  template <int Lanes, bool Down>
  WF_DEVICE PerLane<float, Lanes> get(int row, int column) {
    constexpr int run = Down ? 1 : Lanes < 4 ? Lanes : 4;
    PerLane<float, Lanes> found;
    WF_UNROLL for (int i = 0; i < Lanes; i += run) {
      const float* from = values + offset(row, column) + (Down ? offset(i, 0) : offset(0, i));
      const auto packed = read(reinterpret_cast<const Pack<float, run>*>(from));
      WF_UNROLL for (int j = 0; j < run; ++j) found[i + j] = packed[j];
    }
    return found;
  }
};

/// One warp's 16 rows of a tile.
template <class Body>
struct Strip {
  using At = typename Body::At;
  static constexpr int lanes = Body::lanes;
  static constexpr bool down = Body::inner < Body::first_column_axis;  // packs lie down the columns
  static constexpr bool reduces = Body::kept_rank < Body::rank;
  static constexpr int line = (down ? Chunk::rows : Chunk::columns) / lanes;      // in packs
  static constexpr int packs = Chunk::rows * Chunk::columns / lanes / warp_size;  // for a thread
  /// How many are loaded together. A thread's nth pack of every chunk lies in the same row.
  static constexpr int group =
      reduces || packs < 4 || sizeof(typename Body::Loaded0) == 1 ? packs : 4;

  const Body& body;
  TilePlace corner;
  typename Body::Row rows[group];
  typename Body::Totals0 totals[group];

  /// Where the thread's nth pack starts in a chunk.
  static WF_DEVICE int along() { return lane_index() % line * lanes; }
  static WF_DEVICE int across(int n) { return lane_index() / line + n * (warp_size / line); }
  static WF_DEVICE int row_of(int n) { return down ? along() : across(n); }
  static WF_DEVICE int column_of(int n) { return down ? across(n) : along(); }

  WF_DEVICE At point(int row, int column) const {
    At at;
    unravel<0, Body::first_row_axis>(body, corner.matrix, at);
    unravel<Body::first_row_axis, Body::first_column_axis>(body, row, at);
    unravel<Body::first_column_axis, Body::rank>(body, column, at);
    at.mask = row < corner.end_row ? all_lanes<lanes> : 0;
    if constexpr (Body::ragged) {  // otherwise, every chunk is whole across
      at.mask &= down ? (column < body.n ? lanes_within<lanes>(row, corner.end_row) : 0)
                      : lanes_within<lanes>(column, body.n);
    }
    return at;
  }

  WF_DEVICE void enter() {
    WF_UNROLL for (int n = 0; n < group; ++n) {
      rows[n] = body.enter(point(corner.row + row_of(n), 0));
    }
  }

  /// All that a group of packs needs.
  struct Inputs {
    At at[group];
    typename Body::Loaded0 loaded[group];
    PerLane<float, lanes> products[group][Body::products];
  };

  /// `sums` holds `Chunks` chunks of each product, one product after the other.
  template <int Chunks>
  WF_DEVICE Inputs gather(const auto* sums, Chunk& chunk, int number, int first) const {
    Inputs in;
    // Past the last column, it loads what is never used from where it can.
    const int left = corner.column + number * Chunk::columns;
    WF_UNROLL for (int n = 0; n < group; ++n) {
      in.at[n] =
          point(corner.row + row_of(first + n), (left < body.n ? left : 0) + column_of(first + n));
      in.loaded[n] = body.load(Stage<0>{}, in.at[n], nullptr, rows[n]);
    }
    WF_UNROLL for (int product = 0; product < Body::products; ++product) {
      if (first == 0 || Body::products > 1) {
        sync_warp();
        chunk.fill<0, Chunks>(sums + product * Chunks * 16, number);
        sync_warp();
      }
      WF_UNROLL for (int n = 0; n < group; ++n) {
        in.products[n][product] = chunk.get<lanes, down>(row_of(first + n), column_of(first + n));
      }
    }
    return in;
  }

  template <int Chunks>
  WF_DEVICE void run(const auto* sums, Chunk& chunk) {
    // With one warp to a scheduler, nothing else hides a wait. So a light epilogue is unrolled, and
    // gathers each chunk's inputs during the one before, into the registers that its sums leave.
    constexpr bool unrolled = Body::light && packs == group;
    // Two products in the widest tile leave too few for that until one chunk has ended. Single
    // lanes need an address each, and never have enough.
    constexpr bool crowded = Body::products > 1 && Body::tile_columns > 128;
    constexpr int first_ahead = lanes == 1 ? Chunks : crowded ? 2 : 1;
    Inputs next;
    WF_UNROLL_BY(unrolled ? Chunks : 1) for (int i = 0; i < Chunks; ++i) {
      WF_NO_UNROLL for (int first = 0; first < packs; first += group) {
        const Inputs in =
            unrolled && i >= first_ahead ? next : gather<Chunks>(sums, chunk, i, first);
        if (unrolled && i + 1 >= first_ahead && i + 1 < Chunks)
          next = gather<Chunks>(sums, chunk, i + 1, 0);
        WF_UNROLL for (int n = 0; n < group; ++n) {
          body.apply(Stage<0>{}, in.at[n], in.loaded[n], rows[n], totals[n], in.products[n]);
        }
      }
      if (corner.column + (i + 1) * Chunk::columns >= body.n) break;
    }
  }

  /// Leaves the totals in the array for tile column `number`.
  WF_DEVICE void leave(int number) {
    using Totals = typename Body::Totals0;
    const long long first =
        (static_cast<long long>(number) * body.batch.divisor + corner.matrix) * body.m;
    WF_UNROLL for (int distance = 1; distance < line; distance *= 2) {
      WF_UNROLL for (Totals& row_totals : totals) merge_lanes(row_totals, distance);
    }
    WF_UNROLL for (int n = 0; n < group; ++n) {
      const int row = corner.row + row_of(n);
      if (column_of(n) == 0 && row < corner.end_row) {
        write(reinterpret_cast<Totals*>(body.partials) + first + row, totals[n]);
      }
    }
  }
};

template <class Body, class Sum, int Slabs, int Count>
WF_DEVICE void run_epilogue(const Body& body, TilePlace tile, Sum (&sums)[Slabs][Count],
                            Chunk& chunk) {
  constexpr int chunks = Count / 16 / Body::products;
  tile.row += warp_index() % 4 * Chunk::rows;
  WF_NO_UNROLL for (int slab = 0; slab < Slabs && tile.row < tile.end_row; ++slab, tile.row += 64) {
    Strip<Body> strip{body, tile};
    strip.enter();
    strip.template run<chunks>(sums[0], chunk);
    if constexpr (Strip<Body>::reduces) strip.leave(tile.column / (chunks * Chunk::columns));
    if (slab == Slabs - 1) break;
    // Moving the second slab to the first one's registers lets one copy of the code serve both.
    WF_UNROLL for (int i = 0; i < Count; ++i) sums[0][i] = sums[Slabs - 1][i];
  }
}

}  // namespace wf
