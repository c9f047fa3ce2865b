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
  typename Body::Index first_column;
  int element = 0;  // where the current pack's first element lies
  int own_column = 0;

  WF_DEVICE int row_length() const {
    return body.tile_width.divisor + (Body::shifts ? pack_size : 0);
  }
  WF_DEVICE int pitch() const { return row_length() | 1; }
  WF_DEVICE void select(int pack_row, int column) {
    element = pack_row * pitch() * pack_size + column;
    own_column = column;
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

  /// The same where rows start mid-vector. Each lies in shared memory as far past a pack's boundary
  /// as it does in global memory, so that vectors still move whole. Calls move(shared pack, global
  /// pack, mask), where the mask may reach `beyond` the tile into the rest of the row.
  template <class T, class Index>
  WF_DEVICE void for_each_shifted_pack(int slot, auto* corner, Index row_step, bool beyond,
                                       auto move) const {
    WF_NO_UNROLL for (int pack = thread_index(); pack < rows * body.copy_width.divisor;
                      pack += Threads) {
      const int row = body.copy_width.quotient(pack);
      auto* start = corner + row * row_step;
      const int column =
          body.copy_width.remainder(pack) * pack_size - past_boundary<pack_size>(start);
      if (column >= columns) continue;
      const Mask mask =
          beyond ? pack_within<pack_size, Index>(first_column + column, body.across_length)
                 : pack_within<pack_size>(column, columns);
      const int padded = pack + row / pack_size * (pitch() - row_length());
      move(reinterpret_cast<Pack<T, pack_size>*>(array<T>(slot)) + padded, start + column, mask);
    }
  }

  template <class T, class Index>
  WF_DEVICE void fetch(int slot, const T* corner, Index row_step) const {
    if constexpr (Body::shifts) {
      return for_each_shifted_pack<T>(slot, corner, row_step, true,
                                      [](auto* shared, const T* from, Mask mask) {
                                        fetch_pack(shared, from, Adjacent{}, mask);
                                      });
    }
    for_each_pack<T>(slot, [&](Pack<T, pack_size>* shared, int row, int column, Mask mask) {
      fetch_pack(shared, corner + row * row_step + column, Adjacent{}, mask);
    });
  }
  template <class T, class Index>
  WF_DEVICE void flush(int slot, T* corner, Index row_step) const {
    if constexpr (Body::shifts) {
      return for_each_shifted_pack<T>(
          slot, corner, row_step, false,
          [](auto* shared, T* to, Mask mask) { store_pack(to, Adjacent{}, mask, read(shared)); });
    }
    for_each_pack<T>(slot, [&](Pack<T, pack_size>* shared, int row, int column, Mask mask) {
      store_pack(corner + row * row_step + column, Adjacent{}, mask, read(shared));
    });
  }

  /// Of element `i` of the current pack, which starts at `global`.
  template <class T>
  WF_DEVICE T* place(int slot, const T* global, auto step, int i) const {
    const int shift =
        (past_boundary<pack_size>(global) - own_column + i * static_cast<int>(step % pack_size)) &
        (pack_size - 1);
    return array<T>(slot) + element + i * row_length() + (Body::shifts ? shift : 0);
  }
  template <class T>
  WF_DEVICE Pack<T, pack_size> get(int slot, const T* global, auto step, Mask) const {
    Pack<T, pack_size> packed{};
    WF_UNROLL for (int i = 0; i < pack_size; ++i)
        packed.set_bits(i, read_bits(place(slot, global, step, i)));
    return packed;
  }
  template <class T>
  WF_DEVICE void put(int slot, const T* global, auto step, const Pack<T, pack_size>& packed) const {
    WF_UNROLL for (int i = 0; i < pack_size; ++i)
        write_bits(place(slot, global, step, i), packed.bits(i));
  }
};

template <class Body>
concept TransposeBody = requires(const Body& body, typename Body::At at, StagedTile<1, Body> tile) {
  needs(body.inner_length, body.across_length, body.tile_length, body.tile_width, body.tile_packs,
        body.copy_width, body.rows_adjoin, body.shifts, body.stages_stores);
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
      static_cast<int>(minimum<Index>(columns, body.tile_width.divisor)), corner[Across]};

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
