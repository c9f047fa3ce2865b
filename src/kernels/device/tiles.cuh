// Tiles of 8- and 16-bit matrices: where tensor copies find them, and how tensor cores read them.
#pragma once

#include "space.cuh"

namespace wf {

/// Every row of a tile in shared memory is 128 bytes, or 64 16-bit elements. A wider tile is
/// several panels, one after the other.
constexpr int panel_width = 64;
constexpr int panel_row_bytes = 128;

/// Where a byte of a row lies in its panel. See `copy_box`.
WF_DEVICE unsigned swizzled(unsigned row, unsigned byte) {
  return row * panel_row_bytes + (byte ^ row % 8 * 16);
}

/// A batch of matrices in global memory. Its batch has two axes, and either may be broadcast.
struct Tiled {
  TensorMap map;
  Divider<int> inner_batch;
  int last_inner;  // zero if broadcast
  int last_outer;

  /// The corner of a box in matrix `batch`, at `x` along its contiguous axis and `y` along the
  /// other.
  WF_DEVICE Corner corner(int x, int y, int batch) const {
    return {x, y, minimum(inner_batch.remainder(batch), last_inner),
            minimum(inner_batch.quotient(batch), last_outer)};
  }
};

/// Numbers the cells of a grid down a band a few rows high, then across it, then down the next.
/// Those in flight at any time then lie close together, and share what they read in L2.
struct BandOrder {
  Divider<int> band_cells;
  Divider<int> height;
  Divider<int> last_height;
  int whole_bands;

  struct Place {
    int down;
    int across;
  };
  WF_DEVICE Place place(int number) const {
    const int band = band_cells.quotient(number);
    const int in_band = band_cells.remainder(number);
    const Divider<int>& rows = band < whole_bands ? height : last_height;
    return {band * height.divisor + rows.remainder(in_band), rows.quotient(in_band)};
  }
};

/// A tile in shared memory, as a factor of products that each take 32 bytes of k.
///
/// If k runs along the rows, it is one panel with a row for each row or column of the product. If
/// `Transposed`, k runs down `Depth` rows, and there is a panel for every 64 rows or columns.
template <bool Transposed, int Depth = panel_width>
struct Factor {
  unsigned start;  // in units of 16 bytes

  WF_DEVICE explicit Factor(unsigned address) : start(address >> 4 & 0x3fff) {}
  /// The tile that lies so many bytes further on.
  WF_DEVICE Factor after(int bytes) const {
    Factor moved = *this;
    moved.start += bytes >> 4;
    return moved;
  }

  /// The descriptor for the `step`th of those, from the product's row or column `first` on.
  WF_DEVICE unsigned long long at(int step, int first = 0) const {
    const int panel_bytes = Depth * panel_row_bytes;
    const int offset = Transposed ? first / panel_width * panel_bytes + step * 16 * panel_row_bytes
                                  : first * panel_row_bytes + step * 32;
    // In units of 16 bytes: the start, the distance between panels, and that between eight rows.
    const unsigned low = start + (offset >> 4) + (Transposed ? panel_bytes << 12 : 1 << 16);
    constexpr unsigned long long swizzled_rows = 1U << 30 | 8 * panel_row_bytes >> 4;
    return swizzled_rows << 32 | low;
  }
};

}  // namespace wf
