// The tiled transpose skeleton. Some of the body's arrays are contiguous along its inner axis and
// others along the axis `Across`. A block takes a tile of both axes and passes the second kind
// through shared memory, so that every access to global memory is a vector.
#pragma once

#include "space.cuh"

namespace wf {

/// A tile's staged arrays. Each lies in shared memory as it does in global memory: `tile_length`
/// rows of `tile_width` elements. Every `pack_size` rows are padded to an odd number of packs, so
/// that neighbouring threads, which read rows that far apart, use different banks.
template <int Threads, class Body>
struct StagedTile {
  static constexpr int pack_size = Body::pack_size;
  const Body& body;
  int rows;  // what is left of the tile at the array's edges
  int columns;
  int element = 0;  // where the current pack's first element lies

  WF_DEVICE int pitch() const { return body.tile_width.divisor | 1; }
  WF_DEVICE void select(int pack_row, int column) {
    element = pack_row * pitch() * pack_size + column;
  }

  template <class T>
  WF_DEVICE T* array(int slot) const {
    return reinterpret_cast<T*>(shared_memory() + slot * body.tile_packs);
  }

  /// Calls move(shared pack, row, column, mask) for this thread's share of the tile.
  template <class T>
  WF_DEVICE void for_each_pack(int slot, auto move) const {
    // Rows that follow each other in memory (three channels, say) are copied as one long row.
    const int width = body.tile_width.divisor;
    const int copy_rows = body.rows_adjoin ? 1 : rows;
    const int copy_columns = body.rows_adjoin ? rows * width : columns;
    const int count = body.tile_length.divisor * width;
    WF_NO_UNROLL for (int pack = thread_index(); pack < count; pack += Threads) {
      const int row = body.copy_width.quotient(pack);
      const int column = body.copy_width.remainder(pack) * pack_size;
      if (row >= copy_rows || column >= copy_columns) continue;
      const int padded = pack + body.tile_width.quotient(pack) * (pitch() - width);
      move(reinterpret_cast<Pack<T, pack_size>*>(array<T>(slot)) + padded, row, column,
           pack_within<pack_size>(column, copy_columns));
    }
  }

  /// Rows that start mid-vector move by elements, and neighbouring threads have neighbouring ones.
  /// A thread calls `take` for many of one column, to have them in flight, and then `give`.
  template <class T>
  WF_DEVICE void for_each_element(int slot, auto take, auto give) const {
    constexpr int groups = 24 / pack_size > 0 ? 24 / pack_size : 1;  // of `pack_size` rows
    const int column = body.tile_width.remainder(thread_index());
    const int together = body.tile_width.quotient(Threads);
    int first = body.tile_width.quotient(thread_index());
    if (column >= columns || first >= together) return;
    WF_NO_UNROLL for (; first * pack_size < rows; first += groups * together) {
      Bits<T> bits[groups * pack_size];
      const auto each = [&](auto use) {
        WF_UNROLL for (int i = 0; i < groups * pack_size; ++i) {
          const int group = first + i / pack_size * together,
                    row = group * pack_size + i % pack_size;
          T* shared = array<T>(slot) + group * pitch() * pack_size +
                      i % pack_size * body.tile_width.divisor + column;
          if (row < rows) use(bits[i], shared, row, column);
        }
      };
      each(take);
      each(give);
    }
  }

  template <class T, class Index>
  WF_DEVICE void fetch(int slot, const T* corner, Index row_step) const {
    if constexpr (Body::by_elements) {
      return for_each_element<T>(
          slot,
          [&](Bits<T>& bits, T*, int row, int column) {
            bits = read_bits(corner + (row * row_step + column));
          },
          [](Bits<T> bits, T* shared, int, int) { write_bits(shared, bits); });
    }
    for_each_pack<T>(slot, [&](Pack<T, pack_size>* shared, int row, int column, Mask mask) {
      fetch_pack(shared, corner + row * row_step + column, Adjacent{}, mask);
    });
  }
  template <class T, class Index>
  WF_DEVICE void flush(int slot, T* corner, Index row_step) const {
    if constexpr (Body::by_elements) {
      return for_each_element<T>(
          slot, [](Bits<T>& bits, T* shared, int, int) { bits = read_bits(shared); },
          [&](Bits<T> bits, T*, int row, int column) {
            write_bits(corner + (row * row_step + column), bits);
          });
    }
    for_each_pack<T>(slot, [&](Pack<T, pack_size>* shared, int row, int column, Mask mask) {
      store_pack(corner + row * row_step + column, Adjacent{}, mask, read(shared));
    });
  }

  template <class T>
  WF_DEVICE Pack<T, pack_size> get(int slot, const T*, auto, Mask) const {
    return load_pack<pack_size>(array<T>(slot) + element, body.tile_width.divisor,
                                whole_pack<pack_size>);
  }
  template <class T>
  WF_DEVICE void put(int slot, const Pack<T, pack_size>& packed) const {
    store_pack(array<T>(slot) + element, body.tile_width.divisor, whole_pack<pack_size>, packed);
  }
};

template <class Body>
concept TransposeBody = requires(const Body& body, typename Body::At at, StagedTile<1, Body> tile) {
  needs(body.inner_length, body.across_length, body.tile_length, body.tile_width, body.tile_packs,
        body.copy_width, body.rows_adjoin, body.by_elements, body.stages_stores);
  body.fetch(at, tile), body.flush(at, tile);
  body.apply(Pass<0>{}, at, body.load(Pass<0>{}, at, tile), tile);
} && PackedBody<Body>;

template <int Threads, int Unroll, int Across, TransposeBody Body>
WF_DEVICE void run_transpose(const Body& body) {
  using Index = typename Body::Index;
  constexpr int pack_size = Body::pack_size;

  typename Body::At corner;
  unravel<0, Body::rank>(body, block_index(), corner);
  corner.coordinates[Body::inner] *= body.tile_length.divisor * pack_size;
  corner.coordinates[Across] *= body.tile_width.divisor;
  const Index rows = body.inner_length - corner[Body::inner];
  const Index columns = body.across_length - corner[Across];
  StagedTile<Threads, Body> tile{
      body, static_cast<int>(minimum<Index>(rows, body.tile_length.divisor * pack_size)),
      static_cast<int>(minimum<Index>(columns, body.tile_width.divisor))};

  body.fetch(corner, tile);
  wait_for_copies();
  sync_block();

  const int count = body.tile_length.divisor * tile.columns;
  WF_NO_UNROLL for (int first = thread_index(); first < count; first += Threads * Unroll) {
    typename Body::At at[Unroll];
    typename Body::Loaded0 loaded[Unroll];
    WF_UNROLL for (int u = 0; u < Unroll; ++u) {
      const int pack = first + u * Threads;
      const int pack_row = body.tile_length.remainder(pack);
      const int column = body.tile_length.quotient(pack);
      at[u] = corner;
      at[u].coordinates[Body::inner] += pack_row * pack_size;
      at[u].coordinates[Across] += column;
      at[u].mask = pack < count ? pack_within<pack_size>(pack_row * pack_size, tile.rows) : 0;
      tile.select(pack_row, column);
      if (at[u].mask != 0) loaded[u] = body.load(Pass<0>{}, at[u], tile);
    }
    WF_UNROLL for (int u = 0; u < Unroll; ++u) {
      const int pack = first + u * Threads;
      tile.select(body.tile_length.remainder(pack), body.tile_length.quotient(pack));
      if (at[u].mask != 0) body.apply(Pass<0>{}, at[u], loaded[u], tile);
    }
  }

  if constexpr (Body::stages_stores) {
    sync_block();
    body.flush(corner, tile);
  }
}

}  // namespace wf
