// The scales of a matmul's operands, which each warp reads for itself, a step ahead. Every
// instruction here delays the next wgmma, so a lane loads only one row's scale, through a pointer
// that it keeps. Passing them through shared memory measured at least 7% slower.
#pragma once

#include "matmul_block.cuh"

namespace wf {

/// One operand's. A *line* is a row of A or a column of B.
struct Scales {
  const float* data;
  const long long (&strides)[3];  // of matrices, and of blocks of lines and of steps
  int line_shift, step_shift;     // from a line or step to its block

  WF_DEVICE const float* at(int matrix, int line, int step) const {
    return data + matrix * strides[0] + (line >> line_shift) * strides[1] +
           (step >> step_shift) * strides[2];
  }
  WF_DEVICE bool changes_at(int step) const { return (step & ((1 << step_shift) - 1)) == 0; }
};

/// This thread's row `r` among its warpgroup's 64.
WF_DEVICE int row_in_slab(int r) { return row_of(thread_index() / warp_size % 4, r); }

template <class Body, int Slabs>
struct TileScales {
  static constexpr int width = Body::tile_columns / Body::products;
  /// Unless a matmul's columns in the tile share one scale, each lane reads some for its warp.
  static constexpr bool by_column = Body::b_scaled && !Body::b_scales_alike;
  static constexpr int spacing = by_column ? warp_size : width;
  static constexpr int columns = Body::tile_columns / spacing;

  template <class T>
  struct Each {
    T of_row;  // the lanes of a quad take one each
    T of_columns[columns];
  };

  const Body& body;
  int step;  // whose scales `places` point to
  Each<const float*> places;
  Each<float> loaded;

  /// Loads those of the job's first step, and points to the second's.
  WF_DEVICE void start(const Job& job) {
    step = job.first_k / Body::step_k;
    if constexpr (Body::a_scaled) {
      const int i = lane_index() % (2 * Slabs);
      const int row = job.row + i / 2 * 64 + i % 2 * 8 + row_in_slab(0);
      places.of_row = body.a_scales().at(job.a_matrix, minimum(row, body.m - 1), step);
    }
    if constexpr (Body::b_scaled) {
      WF_UNROLL for (int i = 0; i < columns; ++i) {
        // Even a shared scale is addressed by lane, or the compiler would wait for it at once, to
        // move it to a uniform register.
        const int column = job.column + i * spacing % width + lane_index();
        places.of_columns[i] =
            body.b_scales(i * spacing / width).at(job.b_matrix, minimum(column, body.n - 1), step);
      }
    }
    if (job.steps > 0) load();
    advance();
  }

  WF_DEVICE void load() {
    loaded.of_row = Body::a_scaled ? read(places.of_row) : 1;
    WF_UNROLL for (int i = 0; i < columns; ++i) {
      loaded.of_columns[i] = Body::b_scaled ? read(places.of_columns[i]) : 1;
    }
  }

  WF_DEVICE void advance() {
    ++step;
    const auto move = [&](const float*& place, const Scales& scales) {
      place += !Body::scales_span_steps || scales.changes_at(step) ? scales.strides[2] : 0;
    };
    if constexpr (Body::a_scaled) move(places.of_row, body.a_scales());
    if constexpr (Body::b_scaled) {
      WF_UNROLL for (int i = 0; i < columns; ++i) {
        move(places.of_columns[i], body.b_scales(i * spacing / width));
      }
    }
  }

  /// A step's scales, in other registers than those that the next loads land in.
  struct Ready {
    RowVector<float> of_rows[Body::products][Slabs];  // times the columns', unless `by_column`
    const float* of_columns;

    /// Columns' scales reach the whole warp through memory that only its epilogue uses.
    WF_DEVICE void take(const Each<float>& loaded, Subtile& subtile) {
      WF_UNROLL for (int j = 0; j < Body::products; ++j) {
        const float own = fmaf(loaded.of_row, by_column ? 1 : loaded.of_columns[j], 0);
        WF_UNROLL for (int i = 0; i < Slabs * 2; ++i) {
          of_rows[j][i / 2][i % 2] = Body::a_scaled ? from_quad_lane(own, i) : own;
        }
        if constexpr (Body::b_scaled && !Body::a_scaled) fence_registers(of_rows[j]);
      }
      if constexpr (by_column) {
        sync_warp();
        WF_UNROLL for (int i = 0; i < columns; ++i)
            write(subtile.values + i * warp_size + lane_index(), loaded.of_columns[i]);
        sync_warp();
        of_columns = subtile.values + quad_lane() * 2;
      }
    }

    WF_DEVICE float of(int slab, Cell<Body::tile_columns> cell) const {
      const int left = 8 * cell.block();
      const float scale = of_rows[left / width][slab][cell.own_row()];
      if constexpr (!by_column) return scale;
      return scale * read(reinterpret_cast<const Pack<float, 2>*>(of_columns + left))[cell.side()];
    }
  };
};

}  // namespace wf
