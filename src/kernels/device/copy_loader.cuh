// The loader of every GPU from Ampere on. All of a block's threads copy a tile together, 16 bytes
// at a time by cp.async, and leave it as TMA would: swizzled, with zeros past the array's edges.
#pragma once

#include "tiles.cuh"

namespace wf {

/// What stands for a tensor map. A row ends with a whole vector unless it is `Ragged`.
template <bool Ragged>
struct Strided {
  const char* data;
  long long strides[3];  // in bytes: of rows, and of the batch's two axes
  unsigned rows, row_bytes;
};

WF_DEVICE const char* from_lane(const char* address, unsigned lane) {
  return shuffle_xor(address, lane ^ lane_index());
}

/// Eight neighbouring threads take a row of a panel. A load is there once each thread has waited
/// for its own copies, and the block has then met at a barrier.
template <int Threads>
struct CopyLoader {
  static constexpr int rows_at_once = Threads / 8;
  static WF_DEVICE int first_byte() { return static_cast<unsigned>(thread_index()) % 8 * 16; }
  static WF_DEVICE int first_row() { return static_cast<unsigned>(thread_index()) / 8; }

  /// Calls `use(row, i)` for this thread's `i`th of so many rows.
  template <int Rows>
  static WF_DEVICE void each_row(auto use) {
    WF_UNROLL for (int i = 0; i * rows_at_once < Rows; ++i) {
      const int row = first_row() + i * rows_at_once;
      if ((i + 1) * rows_at_once <= Rows || row < Rows) use(row, i);
    }
  }
  /// Bit i is for this thread's `i`th row. It is not unrolled, since `test` is the user's code.
  template <int Rows>
  static WF_DEVICE Mask rows_where(auto test) {
    Mask found = 0;
    WF_NO_UNROLL for (unsigned row = first_row(); row < Rows; row += rows_at_once) {
      found |= Mask{test(static_cast<int>(row))} << row / rows_at_once;
    }
    return found;
  }

  /// Of a row, `byte` bytes into it.
  static WF_DEVICE const char* address(const auto& map, Corner at, unsigned byte = 0) {
    return map.data + (at.z * map.strides[1] + at.w * map.strides[2]) +
           (at.y * map.strides[0] + byte);
  }

  /// To one row of the first so many panels. `source` lies `byte` bytes into its own row.
  template <int Panels, class Tile, bool Ragged>
  static WF_DEVICE void load_row(Tile& tile, int row, const Strided<Ragged>& map,
                                 const char* source, unsigned byte, bool exists) {
    WF_UNROLL for (int panel = 0; panel < Panels; ++panel) {
      char* to = tile.bytes + panel * Tile::panel_bytes + swizzled(row, first_byte());
      const unsigned further = panel * panel_row_bytes;
      const bool wanted = exists & (byte + further < map.row_bytes);
      const unsigned left = map.row_bytes - byte - further;
      if (Ragged && wanted && left < 16) {  // the array may end before the vector does
        write(reinterpret_cast<Pack<char, 16>*>(to), {});
        WF_NO_UNROLL for (int i = 0; i < left; ++i) write(to + i, read(source + further + i));
      } else {
        copy_or_clear<16>(to, source + further, wanted);
      }
    }
  }

  /// Rows that follow each other, from row `y` of a matrix to row `first` of the tile. `source` is
  /// where this thread starts. Its rows that are `hidden` become zeros.
  template <int Rows, int Panels>
  static WF_DEVICE void load_rows(auto& tile, int first, const auto& map, const char* source,
                                  unsigned byte, unsigned y, Mask hidden) {
    each_row<Rows>([&](int row, int i) {
      load_row<Panels>(tile, first + row, map, source, byte,
                       (y + row < map.rows) & !has_bit(hidden, i));
      source = opaque(source + rows_at_once * map.strides[0]);  // or it would multiply for each
    });
  }

  /// As `TmaLoader::load_box`.
  template <int Rows, class Tile, class Map>
  static WF_DEVICE void load_box(Tile& tile, int first, const Tiled<Map>& from, Corner at,
                                 auto...) {
    const unsigned byte = at.x * sizeof(typename Tile::Element) + first_byte();
    const char* source = address(from.map, {0, at.y + first_row(), at.z, at.w}, byte);
    load_rows<Rows, 1>(tile, first, from.map, source, byte, at.y, 0);
  }

  /// For `load`. Finding it takes more instructions than a load does, so a loop should keep it.
  static WF_DEVICE const char* start_of(const auto& from, int matrix) {
    return address(from.map, from.corner(0, 0, matrix));
  }
  /// A whole tile, from row `y` of the matrix at `start`.
  template <class Tile>
  static WF_DEVICE void load(Tile& tile, const auto& from, const char* start, unsigned y,
                             Mask hidden = 0) {
    const char* source = start + ((y + first_row()) * from.map.strides[0] + first_byte());
    load_rows<Tile::rows, Tile::panels>(tile, 0, from.map, source, first_byte(), y, hidden);
  }

  /// Finding a row that may lie anywhere is costly, so each lane finds one of those of its warp.
  static WF_DEVICE int row_to_find() {
    return lane_index() / 4 * rows_at_once + thread_index() / warp_size * 4 + lane_index() % 4;
  }
  /// A whole tile of such rows. This lane's is row `y` of `matrix`, or zeros if `y` is negative.
  template <class Tile>
  static WF_DEVICE void gather(Tile& tile, const auto& from, int y, int matrix, Mask hidden = 0) {
    static_assert(Tile::rows <= 8 * rows_at_once);
    const char* found = y < 0 ? nullptr : address(from.map, from.corner(0, y, matrix));
    each_row<Tile::rows>([&](int row, int i) {
      const char* start = from_lane(found, 4 * i + lane_index() / 8);
      load_row<Tile::panels>(tile, row, from.map, start + first_byte(), first_byte(),
                             (start != nullptr) & !has_bit(hidden, i));
    });
  }

  /// As `TmaLoader::load_box`, for patches. Their rows too may lie anywhere.
  template <int Rows, class Tile, class Map, int Rank>
  static WF_DEVICE void load_box(Tile& tile, int first, const Im2col<Map, Rank>& from, Corner at,
                                 auto...) {
    static_assert(Rows <= 8 * rows_at_once && Rows % rows_at_once == 0);
    const PatchCorner<Rank> own = from.locate({at.x, at.y + row_to_find(), at.z, 0});
    const int found = from.pixel_at(own);
    const unsigned byte = own.channel * sizeof(typename Tile::Element) + first_byte();
    each_row<Rows>([&](int row, int i) {
      const int pixel = shuffle_xor(found, (4 * i + lane_index() / 8) ^ lane_index());
      const char* source = from.map.data + (pixel * from.map.strides[0] + byte);
      load_row<1>(tile, first + row, from.map, source, byte, pixel >= 0);
    });
  }

  /// Calls `use(row, column)` for each vector of a tile that this thread loads.
  template <class Tile>
  static WF_DEVICE void each_vector(const Tile&, auto use) {
    each_row<Tile::rows>([&](int row, int) {
      WF_UNROLL for (int first = 0; first < Tile::columns; first += Tile::panel_columns) {
        const int column = first + first_byte() / int{sizeof(typename Tile::Element)};
        if (column < Tile::columns) use(row, column);
      }
    });
  }
};

}  // namespace wf
