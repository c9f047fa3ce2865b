// A score may look up an array, as in bias[i - j]. This sums a tile's cotangents for each element.
#pragma once

#include "gradient_items.cuh"

namespace wf {

WF_DEVICE float* sums_of(const auto& body, int batch, int head) {
  return body.sums + batch * body.sums_strides[0] + head * body.sums_strides[1];
}

/// A warpgroup's rows go through shared memory, and each thread adds up one diagonal.
template <class Body>
WF_DEVICE void sum_diagonals(const Body& body, float* sums, char* exchange, int first_row,
                             int first_column, unsigned warp, const auto& terms) {
  constexpr int pitch = Body::columns + 1;
  static_assert(Body::exchange_bytes == Body::rows * pitch * sizeof(float));
  float* tile = reinterpret_cast<float*>(exchange) + warp / 4 * 64 * pitch;
  WF_UNROLL for (const auto cell : terms.cells()) {
    write(tile + cell.row(warp % 4) * pitch + cell.column(), terms[cell]);
  }
  sync_named(1 + warp / 4, 128);
  first_row += warp / 4 * 64;
  const int shift = thread_index() % 128 - 63;  // its columns less its rows
  const int end = minimum(minimum(64, Body::columns - shift), body.row_count - first_row);
  float total = 0;
  WF_UNROLL_BY(8) for (int row = maximum(-shift, 0); row < end; ++row) {
    total += read(tile + row * pitch + row + shift);
  }
  // A diagonal past the last key sums to zero, and has no place.
  if (total != 0) atomic_add(sums + (first_column - first_row + shift + body.row_count - 1), total);
  sync_named(1 + warp / 4, 128);
}

/// `terms` are zero in the columns past the end.
template <class Body>
WF_DEVICE void sum_scores(const Body& body, char* exchange, const RowItem& item, ColumnTile tile,
                          unsigned warp, const Accumulator<Body::columns>& terms) {
  float* sums = sums_of(body, item.batch, tile.head);
  const int first = tile.first / 4;
  if constexpr (Body::by_distance)
    return sum_diagonals(body, sums, exchange, item.first, first, warp, terms);
  WF_UNROLL for (int r = 0; r < 2; ++r) {
    const int row = item.first + row_of(warp, r);
    float total = 0;
    WF_UNROLL for (const auto pair : terms.pairs_in_row(r)) {
      const float left = terms[pair], right = terms[pair.right()];
      total += left + right;
      if (Body::by_score && row < body.row_count && first + pair.column() < body.column_count) {
        atomic_add_pair(sums + row * body.sums_strides[2] + first + pair.column(), left, right);
      }
    }
    if constexpr (!Body::by_score) {
      // One thread makes all the additions to a row, so their order is fixed.
      total = reduce_quad(total, add<float>);
      if (row < body.row_count && quad_lane() == 0) atomic_add(sums + row, total);
    }
  }
}

}  // namespace wf
