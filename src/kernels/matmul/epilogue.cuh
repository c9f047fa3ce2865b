// Runs the user's code on a tile of a matmul's result.
//
// An accumulator gives each thread pairs of columns. A warp passes them through shared memory, a
// subtile at a time, and takes them back as packs of neighbours. So an epilogue is an ordinary
// body, with 16-byte accesses to any array.
//
// A reduction runs along the columns, and leaves each tile's totals for a later launch to merge.
// Where packs lie down the columns, each of their elements has a total of its own.
#pragma once

#include "reductions.cuh"
#include "tiles.cuh"

namespace wf {

struct TilePlace {
  int matrix;  // in the batch. Grouped columns have no batch, and this is where their group ends
  int row;
  int column;
  int end_row;  // of the matrix, or of the group
};

/// Grouped tokens are the tile's columns, if a prologue makes the weights its rows.
template <class Body>
constexpr bool groups_columns = requires { Body::groups_columns; };

struct alignas(16) Subtile {
  static constexpr int rows = 16;
  static constexpr int columns = 32;
  float values[592];

  /// The two halves of every eight columns lie apart, and pairs of rows are padded. Then neither
  /// writes nor reads share banks, and all of a thread's addresses differ by constants.
  static WF_DEVICE int offset(unsigned row, unsigned column) {
    return column / 4 % 2 * 296 + row / 2 * 36 + row % 2 * 16 + column / 8 * 4 + column % 4;
  }

  /// Writes subtile `number`, which is among First..End-1. Registers cannot be indexed as a kernel
  /// runs, so unless `number` is a constant, this branches to code that names them.
  template <int First, int End>
  WF_DEVICE void fill(auto& results, int number) {
    if constexpr (End - First > 1) {
      constexpr int middle = (First + End) / 2;
      number < middle ? fill<First, middle>(results, number) : fill<middle, End>(results, number);
    } else {
      const auto& part = results.template slice<columns>(First * columns);
      float* first = values + offset(row_of(0, 0), quad_lane() * 2);
      WF_UNROLL for (const auto pair : part.pairs()) {
        float* to = first + offset(8 * pair.own_row(), 8 * pair.block());
        write(reinterpret_cast<Pack<float, 2>*>(to),
              pack<float, 2>({bit_cast<float>(part[pair]), bit_cast<float>(part[pair.right()])}));
      }
    }
  }

  template <int Size, bool Down>
  WF_DEVICE PerElement<float, Size> get(int row, int column) {
    constexpr int run = Down ? 1 : Size < 4 ? Size : 4;
    PerElement<float, Size> found;
    WF_UNROLL for (int i = 0; i < Size; i += run) {
      const float* from = values + offset(row, column) + (Down ? offset(i, 0) : offset(0, i));
      const auto packed = read(reinterpret_cast<const Pack<float, run>*>(from));
      WF_UNROLL for (int j = 0; j < run; ++j) found[i + j] = packed[j];
    }
    return found;
  }
};

/// Stores a row that starts mid-vector, as 50,257 logits do, in aligned vectors. A quad has 32 of
/// its 16-bit elements at a time, and each lane takes the last few of the lane before. So only a
/// tile's two edges go element by element.
struct Realigner {
  unsigned last[4] = {};  // this lane's pack of the subtile before
  int column;             // of its pack, in the tile
  int end;                // of the row, in the tile; zero if there is no such row

  template <class T>
  WF_DEVICE void put(int, T* to, auto, const Pack<T, 8>& packed) {
    unsigned words[8];  // the pack before, and this one
    WF_UNROLL for (int i = 0; i < 4; ++i) {
      const auto passed = bit_cast<float>(quad_lane() == 3 ? last[i] : packed.words[i]);
      words[i] = bit_cast<unsigned>(from_quad_lane(passed, (quad_lane() + 3) % 4));
      words[4 + i] = last[i] = packed.words[i];
    }
    // Registers cannot be indexed as a kernel runs, so they move by 4, 2 and 1 elements in turn.
    const int shift = past_boundary<8>(to);
    WF_UNROLL for (int i = 7; i > 1; --i) words[i] = (shift & 4) != 0 ? words[i - 2] : words[i];
    WF_UNROLL for (int i = 7; i > 2; --i) words[i] = (shift & 2) != 0 ? words[i - 1] : words[i];
    Pack<T, 8> aligned;
    WF_UNROLL for (int i = 0; i < 4; ++i) aligned.words[i] =
        shift_pair_left(words[i + 3], words[i + 4], shift % 2 * 16);
    store_pack(to - shift, Aligned{}, pack_within<8>(column - shift, end), aligned);
    column += Subtile::columns;
  }
};

template <class Body>
concept EpilogueBody = requires(const Body& body, typename Body::At at, typename Body::Row row,
                                typename Body::Totals0 totals,
                                PerElement<float, Body::pack_size>* results, Realigner realigner) {
  needs(body.kept_rank, body.first_row_axis, body.first_column_axis, body.products, body.light,
        body.slab_columns, body.batch, body.m, body.n, body.streams_inputs, body.realigns,
        body.enter(at));
  body.apply(Pass<0>{}, at, body.load(Pass<0>{}, at, nullptr, row), row, totals, results,
             realigner);
} && PackedBody<Body>;

/// One warp's 16 rows of a tile.
template <class Body>
struct Strip {
  using At = typename Body::At;
  static constexpr int pack_size = Body::pack_size;
  static constexpr int width = Body::slab_columns / Body::products;
  static constexpr int subtiles = width / Subtile::columns;
  static constexpr bool down = Body::inner < Body::first_column_axis;  // packs lie down the columns
  static constexpr bool reduces = Body::kept_rank < Body::rank;
  static constexpr int line = (down ? Subtile::rows : Subtile::columns) / pack_size;  // in packs
  static constexpr int packs =
      Subtile::rows * Subtile::columns / pack_size / warp_size;  // per thread
  /// How many are loaded together. A thread's nth pack of every subtile lies in the same row.
  static constexpr int group =
      reduces || packs < 4 || sizeof(typename Body::Loaded0) == 1 ? packs : 4;

  const Body& body;
  TilePlace corner;
  typename Body::Row rows[group];
  typename Body::Totals0 totals[group] = {};  // without the braces, NVRTC aborts on some mixed ones
  Realigner realigners[group];

  /// Where the thread's nth pack starts in a subtile.
  static WF_DEVICE int along() { return lane_index() % line * pack_size; }
  static WF_DEVICE int across(int n) { return lane_index() / line + n * (warp_size / line); }
  static WF_DEVICE int row_of(int n) { return down ? along() : across(n); }
  static WF_DEVICE int column_of(int n) { return down ? across(n) : along(); }

  WF_DEVICE int end_column() const { return groups_columns<Body> ? corner.matrix : body.n; }

  WF_DEVICE At point(int row, int column) const {
    At at;
    unravel<0, Body::first_row_axis>(body, corner.matrix, at);
    unravel<Body::first_row_axis, Body::first_column_axis>(body, row, at);
    unravel<Body::first_column_axis, Body::rank>(body, column, at);
    at.mask = row < corner.end_row ? whole_pack<pack_size> : 0;
    if constexpr (Body::ragged) {  // otherwise, every subtile is whole across
      at.columns = pack_within<pack_size>(column, end_column());
      at.mask &= down ? (column < end_column() ? pack_within<pack_size>(row, corner.end_row) : 0)
                      : at.columns;
    }
    return at;
  }

  WF_DEVICE void enter() {
    WF_UNROLL for (int n = 0; n < group; ++n) {
      rows[n] = body.enter(point(corner.row + row_of(n), 0));
      realigners[n].column = along();
      realigners[n].end =
          corner.row + row_of(n) < corner.end_row ? minimum(body.n - corner.column, +width) : 0;
    }
  }

  /// All that a group of packs needs.
  struct Inputs {
    At at[group];
    typename Body::Loaded0 loaded[group];
    PerElement<float, pack_size> products[group][Body::products];
  };

  /// `results` has each matmul's columns, one after the other.
  WF_DEVICE Inputs gather(auto& results, Subtile& subtile, int number, int first) const {
    Inputs in;
    // Past the last column, it loads what is never used from where it can.
    const int left = corner.column + number * Subtile::columns;
    WF_UNROLL for (int n = 0; n < group; ++n) {
      in.at[n] = point(corner.row + row_of(first + n),
                       (left < end_column() ? left : 0) + column_of(first + n));
      in.loaded[n] = body.load(Pass<0>{}, in.at[n], nullptr, rows[n]);
    }
    WF_UNROLL for (int product = 0; product < Body::products; ++product) {
      if (first == 0 || Body::products > 1) {
        sync_warp();
        subtile.fill<0, subtiles>(results.template slice<width>(product * width), number);
        sync_warp();
      }
      WF_UNROLL for (int n = 0; n < group; ++n) {
        in.products[n][product] =
            subtile.get<pack_size, down>(row_of(first + n), column_of(first + n));
      }
    }
    return in;
  }

  WF_DEVICE void run(auto& results, Subtile& subtile) {
    // With one warp to a scheduler, nothing else hides a wait. So a light epilogue is unrolled, and
    // gathers each subtile's inputs during the one before, into the registers that its sums leave.
    constexpr bool unrolled = Body::light && packs == group;
    // Two matmuls in the widest tile leave too few for that until one subtile has ended. Single
    // elements need an address each, and never have enough. Nor do rows that are realigned.
    constexpr bool crowded = Body::products > 1 && Body::slab_columns > 128;
    constexpr int first_ahead = pack_size == 1 || Body::realigns ? subtiles : crowded ? 2 : 1;
    Inputs next;
    WF_UNROLL_BY(unrolled ? subtiles : 1) for (int i = 0; i < subtiles; ++i) {
      WF_NO_UNROLL for (int first = 0; first < packs; first += group) {
        const Inputs in = unrolled && i >= first_ahead ? next : gather(results, subtile, i, first);
        if (unrolled && i + 1 >= first_ahead && i + 1 < subtiles)
          next = gather(results, subtile, i + 1, 0);
        WF_UNROLL for (int n = 0; n < group; ++n) {
          if constexpr (reduces && down) {  // all packs lie in the same rows, and ignore masks
            if (Body::ragged && in.at[n].mask == 0) continue;
          }
          const int own = reduces && down ? 0 : n;
          body.apply(Pass<0>{}, in.at[n], in.loaded[n], rows[own], totals[own], in.products[n],
                     realigners[n]);
        }
      }
      if (corner.column + (i + 1) * Subtile::columns >= end_column()) break;
    }
    if constexpr (Body::realigns) {  // what the last subtile passed on
      WF_UNROLL for (int n = 0; n < group; ++n) {
        auto* to =
            body.realigned(point(corner.row + row_of(n), corner.column + realigners[n].column));
        realigners[n].put(0, to, 0, {});
      }
    }
  }

  /// Leaves the totals in the array for tile column `number`.
  WF_DEVICE void leave(int number)
    requires(down)
  {
    WF_UNROLL for (int distance = line; distance < warp_size; distance *= 2) {
      merge_lanes(totals[0], distance);
    }
    const int row = corner.row + row_of(0);
    auto* to = reinterpret_cast<typename Body::Totals0::One*>(body.partials) +
               (static_cast<long long>(number) * body.batch.divisor + corner.matrix) * body.m + row;
    WF_UNROLL for (int i = 0; i < pack_size; ++i) {
      if (column_of(0) == 0 && row + i < corner.end_row) write(to + i, totals[0].of(i));
    }
  }
  WF_DEVICE void leave(int number)
    requires(!down)
  {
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

/// Asks L2 for what a warpgroup's epilogue will read of so many rows. It then waits a third as long
/// for each subtile's inputs, which it has no registers to load any earlier.
template <int Rows, class Body>
WF_DEVICE void prefetch_inputs(const Body& body, TilePlace tile) {
  if constexpr (Body::streams_inputs) {
    const Strip<Body> strip{body, tile};
    const int row = tile.row + thread_index() % Rows;
    const int end = row < tile.end_row ? minimum(tile.column + strip.width, body.n) : 0;
    WF_NO_UNROLL for (int column = tile.column; column < end; column += Subtile::columns) {
      body.each_input(strip.point(row, column), [](const auto* from) { prefetch_to_l2(from); });
    }
  }
}

/// A slab's rows belong to so many `Warps`.
template <int Warps = 4, class Body, class Slab, int Slabs>
WF_DEVICE void run_epilogue(const Body& body, TilePlace tile, Slab (&slabs)[Slabs],
                            Subtile& subtile) {
  tile.row += warp_index() % Warps * Subtile::rows;
  WF_NO_UNROLL for (int slab = 0; slab < Slabs && tile.row < tile.end_row;
                    ++slab, tile.row += Warps * Subtile::rows) {
    Strip<Body> strip{body, tile};
    strip.enter();
    strip.run(slabs[0], subtile);
    if constexpr (Strip<Body>::reduces) strip.leave(tile.column / strip.width);
    if (slab == Slabs - 1) break;
    // Moving the next slab to the first one's registers lets one copy of the code serve them all.
    WF_UNROLL for (int i = 1; i < Slabs; ++i) {
      WF_UNROLL for (const auto cell : slabs[0].cells()) slabs[i - 1][cell] = slabs[i][cell];
    }
  }
}

}  // namespace wf
