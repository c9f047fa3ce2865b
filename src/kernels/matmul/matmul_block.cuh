// What the matmul skeletons share. Each block stays on its SM and works through tiles of the
// product. One thread keeps a ring of buffers full by tensor copies, and two warpgroups multiply.
//
// In a cluster of two, the blocks' tiles lie one above the other, and each fetches half of B for
// both. Where rows are grouped, they lie side by side and share A, since the tile below may be
// another group's. With two products, the left half of B's tile is one matrix and the right half
// another.
#pragma once

#include "epilogue.cuh"
#include "pipeline.cuh"
#include "tiles.cuh"

namespace wf {

/// A tile, and where its operands are.
struct Job : TilePlace {
  int a_matrix;
  int b_matrix;
  int first_k;
  int steps;  // zero or less if there is nothing to add
};

template <class Body>
struct MatmulBlock {
  static constexpr int depth = Body::depth;
  static constexpr int width = Body::tile_columns / Body::products;
  static constexpr int a_panel_bytes = Body::tile_rows * panel_row_bytes;
  static constexpr int b_panel_bytes = Body::tile_columns * panel_row_bytes;
  static constexpr int a_bytes = Body::a_panels * a_panel_bytes;
  static constexpr bool widens = Body::a_panels < Body::b_panels;
  /// Whether memory says how many steps a tile takes, which may be none.
  static constexpr bool controlled = Body::groups_rows || Body::groups_k || Body::gated;

  using FactorA = Factor<Body::a_transposed>;
  using FactorB = Factor<Body::b_transposed>;

  struct Shared {
    char buffers[depth][a_bytes + Body::b_panels * b_panel_bytes];
    Chunk chunks[8];  // one for each warp that multiplies
    Ring<depth> ring;
    Barrier turns[2];
  };

  const Body& body;
  char* const memory = shared_memory();
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int rank = block_index() & (body.cluster - 1);
  const int first_tile = block_index() >> (body.cluster - 1);

  WF_DEVICE Job job(int number) const {
    const auto [down, across] = body.order.place(body.matrix_tiles.remainder(number));
    if constexpr (Body::groups_rows) {
      const int* entry = body.control + 3 * down;
      const int group = read(entry), row = read(entry + 1);
      const int column = (across * body.cluster + rank) * width;
      const int end_row = column < body.n ? read(entry + 2) : row;
      return {{0, row, column, end_row}, 0, group, 0, group < body.groups ? body.k_steps : 0};
    } else {
      const int matrix = body.matrix_tiles.quotient(number);
      const TilePlace tile{matrix, (down * body.cluster + rank) * Body::tile_rows, across * width,
                           body.m};
      if constexpr (Body::groups_k) {
        // The operands' "matrix" i is all their rows from row i on. The first step starts before
        // that, where copies give zeros, so that the last ends with the group.
        const int start = read(body.control + 2 * matrix);
        const int length = read(body.control + 2 * matrix + 1);
        const int steps = (length + Body::step_k - 1) / Body::step_k;
        return {tile, start, start, length - steps * Body::step_k, steps};
      } else {
        const int batch = body.batch.remainder(matrix), part = body.batch.quotient(matrix);
        int steps = body.k_steps;
        if constexpr (Body::gated) steps = read(body.control) != 0 ? steps : 0;
        if constexpr (Body::a_scaled || Body::b_scaled) {  // k has no scales past its end
          steps = minimum(steps, body.all_steps - part * body.k_steps);
        }
        return {tile, batch, batch, part * body.k_steps * Body::step_k, steps};
      }
    }
  }

  /// For a whole warp, so that the compiler knows that its lanes loop together.
  WF_DEVICE int steps_of(const Job& job) const {
    return controlled ? from_first_lane(job.steps) : job.steps;
  }

  WF_DEVICE void fetch_a(char* panel, Barrier* landed, const Job& job, int k) const {
    constexpr int box = Body::a_transposed || Body::groups_rows ? 64 : Body::tile_rows;
    WF_UNROLL for (int row = 0; row < Body::tile_rows; row += box) {
      const Corner corner = Body::a_transposed ? body.a.corner(job.row + row, k, job.a_matrix)
                                               : body.a.corner(k, job.row + row, job.a_matrix);
      if (!Body::groups_rows || body.cluster == 1) {
        copy_box(panel + row * panel_row_bytes, body.a.map, corner, landed,
                 widens && body.n <= Body::tile_columns);
      } else if (row / box == rank) {
        copy_box_to_pair(panel + row * panel_row_bytes, body.a.map, corner, landed);
      }
    }
  }

  WF_DEVICE void fetch_b(char* panel, Barrier* landed, const Job& job, int k) const {
    constexpr int box = Body::b_transposed ? panel_width : Body::tile_columns / (widens ? 1 : 2);
    WF_UNROLL for (int i = 0; i < Body::tile_columns / box; ++i) {
      const Tiled& b = body.b(i * box / width);
      const int column = job.column + i * box % width;
      const Corner corner = Body::b_transposed ? b.corner(column, k, job.b_matrix)
                                               : b.corner(k, column, job.b_matrix);
      char* to = panel + i * box * panel_row_bytes;
      if (Body::groups_rows || body.cluster == 1) {
        copy_box(to, b.map, corner, landed,
                 !widens && body.m <= Body::tile_rows && body.batch.divisor == 1);
      } else if ((i + static_cast<unsigned>(k) / panel_width) % 2 == rank) {
        copy_box_to_pair(to, b.map, corner, landed);
      }
    }
  }

  WF_DEVICE void produce() const {
    Cursor<depth> next;
    WF_NO_UNROLL for (int number = first_tile; number < body.tiles; number += body.clusters) {
      const Job tile = job(number);
      WF_NO_UNROLL for (int step = 0; step < tile.steps; ++step, next.advance()) {
        Barrier* landed = shared.ring.begin_filling(next, body.step_bytes);
        char* buffer = shared.buffers[next.slot];
        const int k = tile.first_k + step * Body::step_k;
        WF_UNROLL for (int i = 0; i < Body::a_panels; ++i) {
          fetch_a(buffer + i * a_panel_bytes, landed, tile, k + i * panel_width);
        }
        WF_UNROLL for (int i = 0; i < Body::b_panels; ++i) {
          fetch_b(buffer + a_bytes + i * b_panel_bytes, landed, tile, k + i * panel_width);
        }
      }
    }
    // The other block's releases must still find this one here.
    WF_NO_UNROLL for (int i = 0; i < depth; ++i, next.advance()) shared.ring.wait_until_free(next);
  }

  /// Starts a product over the `step`th 32 bytes of two panels' rows.
  template <class Sums>
  static WF_DEVICE void multiply(Sums& sums, FactorA a_panel, int first_row, FactorB b_panel,
                                 int step, bool keep) {
    using A = typename Body::A;
    using B = typename Body::B;
    const auto a = a_panel.at(step, first_row);
    const auto b = b_panel.at(step);
    if constexpr (sizeof(A) == 2) {
      multiply_tiles<is_same<A, bfloat16>, Body::a_transposed, Body::b_transposed>(sums, a, b,
                                                                                   keep);
    } else if constexpr (is_same<A, signed char>) {
      multiply_int8(sums, a, b, keep);
    } else {
      multiply_float8<Format<A>::mantissa_bits, Format<B>::mantissa_bits>(sums, a, b, keep);
    }
  }

  /// `warps` of each block read each buffer.
  WF_DEVICE void run(int warps, auto consume) const {
    if (thread_index() == 0) {
      shared.ring.initialize(warps * body.cluster);
      for (Barrier& turn : shared.turns) initialize(&turn, 128);
      publish_barriers();
    }
    sync_block();
    if (body.cluster > 1) {
      cluster_arrive();
      cluster_wait();
    }

    const int warpgroup = warp_index() / 4;
    if (warpgroup == 0) {
      give_up_registers<24>();
      if (thread_index() == 0) produce();
    } else {
      take_registers<240>();
      consume(warpgroup - 1);
    }
  }
};

}  // namespace wf
