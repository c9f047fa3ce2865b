// What attention's forward and backward kernels share: tiles of scores, and the rows around them.
#pragma once

#include "pipeline.cuh"
#include "tiles.cuh"

namespace wf {

/// What the body's `tile_state` says.
enum : int { empty_tile, partial_tile, full_tile };

/// What a producer says of a tile.
enum : int { partly_hidden = 1, ends_item = 2 };

template <class Body>
WF_DEVICE typename Body::At score_at(int batch, int head, int query, int key, Mask mask = 1) {
  return {{batch, head, query, key}, mask};
}

/// Starts copying a box from row `y` of a matrix to row `row` of each panel.
template <int Panels, int Width = panel_width>
WF_DEVICE void fetch_panels(char* tile, int panel_bytes, int row, const Tiled& from, int y,
                            int matrix, Barrier* landed) {
  Corner corner = from.corner(0, y, matrix);
  WF_UNROLL for (int panel = 0; panel < Panels; ++panel, corner.x += Width) {
    copy_box(tile + panel * panel_bytes + row * panel_row_bytes, from.map, corner, landed);
  }
}

/// Four threads, which each hold two of every eight columns, trade until each holds eight.
WF_DEVICE void gather_columns(unsigned (&pairs)[4]) {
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

/// Writes the first `size` of a row's sums. This thread holds `sum(n, 0)` and `sum(n, 1)` of the
/// nth eight columns.
template <int Columns, class T>
WF_DEVICE void write_row(T* row, int size, auto sum) {
  const int quad = lane_index() % 4;
  WF_UNROLL for (int first = 0; first < Columns / 8; first += 4) {
    if constexpr (sizeof(T) == 4) {
      WF_UNROLL for (int n = first; n < first + 4; ++n) {
        store_pack(row + 8 * n + 2 * quad, Aligned{}, 8 * n < size ? 3 : 0,
                   pack<float, 2>({sum(n, 0), sum(n, 1)}));
      }
    } else {
      Pack<T, 8> packed;
      WF_UNROLL for (int n = 0; n < 4; ++n) {
        packed.words[n] = Format<T>::encode_pair(sum(first + n, 0), sum(first + n, 1));
      }
      gather_columns(packed.words);
      const int column = 8 * (first + quad);
      store_pack(row + column, Aligned{}, column < size ? 0xff : 0, packed);
    }
  }
}

}  // namespace wf
