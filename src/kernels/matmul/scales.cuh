// The scales of a product's operands, which each thread reads for itself, a step ahead. Passing
// them through shared memory, which the tensor cores keep busy, measured about 7% slower.
#pragma once

#include "matmul_block.cuh"

namespace wf {

/// One operand's. A *line* is a row of A or a column of B.
struct Scales {
  const float* data;
  const long long (&strides)[3];  // of matrices, and of blocks of lines and of steps
  int line_shift, step_shift;     // from a line or step to its block

  /// The planner sees to it that this fits.
  WF_DEVICE int offset_of(int line) const {
    return (line >> line_shift) * static_cast<int>(strides[1]);
  }
  WF_DEVICE const float* start(int matrix, int step) const {
    return data + matrix * strides[0] + (step >> step_shift) * strides[2];
  }
  /// From the start of the step before.
  WF_DEVICE long long distance_to(int step) const {
    return (step & ((1 << step_shift) - 1)) == 0 ? strides[2] : 0;
  }
};

/// The first of a thread's two rows in a slab of 64. The other lies 8 below.
WF_DEVICE int own_row() { return thread_index() / warp_size % 4 * 16 + lane_index() / 4; }

template <class Body, int Slabs>
struct TileScales {
  static constexpr int width = Body::tile_columns / Body::products;
  /// Unless a product's columns in the tile share one scale, each lane reads some for its warp.
  static constexpr bool by_column = Body::b_scaled && !Body::b_scales_alike;
  static constexpr int spacing = by_column ? warp_size : width;
  static constexpr int columns = Body::tile_columns / spacing;

  template <class T>
  struct Each {
    T of_rows[Slabs * 2];
    T of_columns[columns];
  };

  const Body& body;
  const float* of_a;
  const float* of_b[Body::products];
  Each<int> offsets;
  Each<float> loaded;

  /// Parts of k may end past the last step. Their values are zeros there, so any scale serves.
  WF_DEVICE TileScales(const Body& body, const Job& job, int step) : body(body) {
    step = minimum(step, body.last_step);
    if constexpr (Body::a_scaled) {
      of_a = body.a_scales().start(job.a_matrix, step);
      WF_UNROLL for (int i = 0; i < Slabs * 2; ++i) {
        const int row = job.row + i / 2 * 64 + i % 2 * 8 + own_row();
        offsets.of_rows[i] = body.a_scales().offset_of(minimum(row, body.m - 1));
      }
    }
    if constexpr (Body::b_scaled) {
      WF_UNROLL for (int i = 0; i < Body::products; ++i) of_b[i] =
          body.b_scales(i).start(job.b_matrix, step);
      WF_UNROLL for (int i = 0; i < columns; ++i) {
        // Even a shared scale is addressed by lane, or the compiler would wait for it at once, to
        // move it to a uniform register.
        const int column = job.column + i * spacing % width + lane_index();
        offsets.of_columns[i] =
            body.b_scales(i * spacing / width).offset_of(minimum(column, body.n - 1));
      }
    }
    if (job.steps > 0) load();
  }

  WF_DEVICE void load() {
    WF_UNROLL for (int i = 0; i < Slabs * 2; ++i) loaded.of_rows[i] =
        Body::a_scaled ? read(of_a + offsets.of_rows[i]) : 1;
    WF_UNROLL for (int i = 0; i < columns; ++i) {
      loaded.of_columns[i] =
          Body::b_scaled ? read(of_b[i * spacing / width] + offsets.of_columns[i]) : 1;
    }
  }

  WF_DEVICE void load_next(int step) {
    // As a branch, this also keeps the compiler from putting its instructions between the products.
    if (step > body.last_step) return;
    if constexpr (Body::a_scaled) of_a += body.a_scales().distance_to(step);
    if constexpr (Body::b_scaled) {
      WF_UNROLL for (int i = 0; i < Body::products; ++i) of_b[i] +=
          body.b_scales(i).distance_to(step);
    }
    load();
  }

  /// A step's scales, in other registers than those that the next loads land in.
  struct Ready {
    float of_rows[Slabs * 2][Body::products];  // times the columns', unless `by_column`
    const float* of_columns;

    /// Columns' scales reach the whole warp through memory that only its epilogue uses.
    WF_DEVICE void take(const Each<float>& loaded, Chunk& chunk) {
      WF_UNROLL for (int i = 0; i < Slabs * 2; ++i) {
        WF_UNROLL for (int j = 0; j < Body::products; ++j) {
          of_rows[i][j] = fmaf(loaded.of_rows[i], by_column ? 1 : loaded.of_columns[j], 0);
        }
        if constexpr (Body::a_scaled || Body::b_scaled) pin(of_rows[i]);
      }
      if constexpr (by_column) {
        sync_warp();
        WF_UNROLL for (int i = 0; i < columns; ++i)
            write(chunk.values + i * warp_size + lane_index(), loaded.of_columns[i]);
        sync_warp();
        of_columns = chunk.values + lane_index() % 4 * 2;
      }
    }

    /// Of the thread's sum `i` in a slab.
    WF_DEVICE float of_sum(int slab, int i) const {
      const float scale = of_rows[slab * 2 + i % 4 / 2][i * 2 / width];
      if constexpr (!by_column) return scale;
      return scale * read(reinterpret_cast<const Pack<float, 2>*>(of_columns + i / 4 * 8))[i % 2];
    }
  };
};

}  // namespace wf
