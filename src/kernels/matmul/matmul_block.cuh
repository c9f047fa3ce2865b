// What the GEMM skeletons share. Blocks are persistent, and their consumer warps multiply tile
// after tile from a ring of buffers. On Hopper the blocks are warp-specialised: one producer thread
// keeps the ring full by TMA. Elsewhere the consumers refill it themselves (`Multistage`).
//
// In a cluster of two, the blocks' tiles lie one above the other, and each multicasts half of B to
// both. Where rows are grouped, they lie side by side and share A, since the tile below may be
// another group's. So do those of a convolution with one row of tiles. With two matmuls, as in
// SwiGLU, each B is one half of the tile's columns.
#pragma once

#include "copy_loader.cuh"
#include "epilogue.cuh"
#include "mma_sync.cuh"
#include "pipeline.cuh"

namespace wf {

/// A tile, and where its operands are.
struct Job : TilePlace {
  int a_matrix;
  int b_matrix;
  int first_k;
  int steps;  // zero or less if there is nothing to add
};

template <class Body>
concept MatmulBody = EpilogueBody<Body> && requires(const Body& body) {
  needs(body.a, body.b(0), body.a_transposed, body.b_transposed, body.a_panels, body.b_panels,
        body.a_scaled, body.b_scaled, body.tile_rows, body.depth, body.step_k, body.step_bytes,
        body.k_steps, body.groups_rows, body.groups_k, body.gated, body.cluster, body.clusters,
        body.tiles, body.matrix_tiles, body.order, body.warp_specialized, body.warps);
};

/// Stands in for a `Ring`, in CUTLASS's multistage pipeline. The buffer at a consumer's cursor is
/// always full: releasing one waits for the next, and starts to fill the released one again.
template <class Block>
struct Multistage {
  const Block& block;
  int number =
      block.first_tile -
      block.body.clusters;  // of the tile that is being fetched, which may be past the consumers'
  Job job{};                // what is left of that

  WF_DEVICE void find_step() {
    while (job.steps <= 0) {
      number += block.body.clusters;
      if (number < block.body.tiles) {
        job = block.job(number);
      } else {  // zeros from past the end of k, so that `fetch` needs no branch
        job.first_k = 1 << 30, job.steps = Block::depth + 1;
      }
    }
  }
  WF_DEVICE void fetch(int slot) {
    block.fetch(slot, nullptr, job, job.first_k);
    commit_copies();
    job.first_k += block.body.step_k, --job.steps;
  }

  /// Fills the first so many buffers.
  template <int Count>
  WF_DEVICE void start() {
    WF_NO_UNROLL for (int slot = 0; slot < Count; ++slot) find_step(), fetch(slot);
    find_step();
    wait_for_copy_groups<Count - 1>();
    sync_block();
  }
  WF_DEVICE void wait_for_next() {
    find_step();
    wait_for_copy_groups<Block::depth - 2>();
    sync_block();
  }

  WF_DEVICE void wait_until_full(auto) const {}
  WF_DEVICE void release(int slot, int) { wait_for_next(), fetch(slot); }
};

template <MatmulBody Body>
struct MatmulBlock {
  using Mma = MmaOf<Body>;
  using Loader = Select<Body::warp_specialized, TmaLoader, CopyLoader<32 * Body::warps>>;
  static constexpr int depth = Body::depth;
  static constexpr int width = Body::tile_columns / Body::products;
  static constexpr bool has_prologue = requires { typename Body::Prologue; };
  /// How many values of k an element of A stands for.
  static constexpr int parts = has_prologue ? Body::step_k * sizeof(typename Body::A) / 128 : 1;
  /// Whether memory says how many steps a tile takes, which may be none.
  static constexpr bool controlled =
      Body::groups_rows || groups_columns<Body> || Body::groups_k || Body::gated;

  static constexpr bool shares_a = Body::groups_rows || requires { Body::shares_a; };
  /// Finding a step's patches takes one thread about as long as the tensor cores need for them. So
  /// a thread of each producer warp then fills some of the buffers.
  static constexpr bool shares_producing = requires(const Body& body) { body.a.slides; } ||
                                           requires(const Body& body) { body.b0.slides; };

  /// 128 bytes of k, for so many lines.
  template <class T, int Lines, bool Transposed>
  using Panel = Select<Transposed, SharedTile<T, panel_width, Lines>,
                       SharedTile<T, Lines, panel_row_bytes / sizeof(T)>>;
  using PanelA = Panel<typename Body::A, Body::tile_rows, Body::a_transposed>;
  using PanelB = Panel<typename Body::B, Body::tile_columns, Body::b_transposed>;
  using OperandA = SharedOperand<PanelA, Body::a_transposed>;
  using OperandB = SharedOperand<PanelB, Body::b_transposed>;
  using Slab = Accumulator<Body::slab_columns, typename Body::TensorSum>;  // a warpgroup's 64 rows

  struct Shared {
    struct {
      PanelA a[Body::a_panels];
      PanelB b[Body::b_panels];
    } buffers[depth];
    Subtile subtiles[Body::warps];  // one for each consumer warp
    Ring<depth> ring;
    Barrier turns[2];
  };
  static_assert(sizeof(Shared) <= Body::shared_bytes);

  static WF_DEVICE OperandB b_after(TileAddress<PanelA> a) {
    return OperandB::of(a.template then<PanelB>(Body::a_panels));
  }

  const Body& body;
  char* const memory = shared_memory();
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int rank = block_index() & (body.cluster - 1);
  const int first_tile = block_index() >> (body.cluster - 1);

  /// Among the consumers.
  static WF_DEVICE unsigned warp() { return warp_index() - (Body::warp_specialized ? 4 : 0); }

  WF_DEVICE Job job(int number) const {
    const auto [down, across] = body.order.place(body.matrix_tiles.remainder(number));
    if constexpr (Body::groups_rows) {
      const int* entry = body.control + 3 * down;
      const int group = read(entry), row = read(entry + 1);
      const int column = (across * body.cluster + rank) * width;
      const int end_row = column < body.n ? read(entry + 2) : row;
      return {{0, row, column, end_row}, 0, group, 0, group < body.groups ? body.k_steps : 0};
    } else if constexpr (groups_columns<Body>) {
      const int* entry = body.control + 3 * across;
      const int group = read(entry), column = read(entry + 1), end = read(entry + 2);
      const int row = (down * body.cluster + rank) * Body::tile_rows;
      const int steps = group < body.groups && column < end ? body.k_steps : 0;
      return {{end, row, column, column < end ? body.m : 0}, group, 0, 0, steps};
    } else {
      const int matrix = body.matrix_tiles.quotient(number);
      TilePlace tile{matrix, (down * body.cluster + rank) * Body::tile_rows, across * width,
                     body.m};
      if constexpr (shares_a) {
        const int column = (across * body.cluster + rank) * width;
        tile = {matrix, 0, column, column < body.n ? body.m : 0};
      }
      if constexpr (Body::groups_k) {
        // The operands' "matrix" i is all their rows from row i on. The first step starts before
        // that, where TMA gives zeros, so that the last ends with the group.
        const int start = read(body.control + 2 * matrix);
        const int length = read(body.control + 2 * matrix + 1);
        const int steps = (length + Body::step_k - 1) / Body::step_k;
        return {tile, start, start, length - steps * Body::step_k, steps};
      } else {
        // With split-K, "matrix" part * batches + batch is one part of k.
        const int batch = body.batch.remainder(matrix), part = body.batch.quotient(matrix);
        int steps = body.k_steps;
        if constexpr (Body::gated) steps = read(body.control) != 0 ? steps : 0;
        if constexpr (Body::a_scaled || Body::b_scaled || has_prologue) {  // none lie past k's end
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

  /// A box that a cluster `shares` is fetched by its block `by`.
  template <int Rows>
  WF_DEVICE void fetch_box(auto& panel, int row, const auto& from, Corner corner, Barrier* landed,
                           bool shares, int by, bool once) const {
    if (!Body::warp_specialized || !shares || body.cluster == 1) {
      Loader::template load_box<Rows>(panel, row, from, corner, landed, once);
    } else if constexpr (Body::warp_specialized) {
      if (by == rank) Loader::multicast(panel, row, from, corner, landed);
    }
  }

  WF_DEVICE void fetch_a(PanelA& panel, Barrier* landed, const Job& job, int k) const {
    constexpr int box = Body::a_transposed ? 64 : Body::tile_rows / (shares_a ? 2 : 1);
    WF_UNROLL for (int row = 0; row < Body::tile_rows; row += box) {
      const Corner corner = Body::a_transposed ? body.a.corner(job.row + row, k, job.a_matrix)
                                               : body.a.corner(k, job.row + row, job.a_matrix);
      fetch_box<box>(panel, row, body.a, corner, landed, shares_a, row / box % 2,
                     has_prologue && body.n <= Body::tile_columns);
    }
  }

  WF_DEVICE void fetch_b(PanelB& panel, Barrier* landed, const Job& job, int k) const {
    constexpr int box =
        Body::b_transposed ? panel_width : Body::tile_columns / (has_prologue ? 1 : 2);
    WF_UNROLL for (int i = 0; i < Body::tile_columns / box; ++i) {
      const auto& b = body.b(i * box / width);
      const int column = job.column + i * box % width;
      const Corner corner = Body::b_transposed ? b.corner(column, k, job.b_matrix)
                                               : b.corner(k, column, job.b_matrix);
      fetch_box<box>(panel, i * box, b, corner, landed, !shares_a,
                     (i + static_cast<unsigned>(k) / panel_width) % 2,
                     !has_prologue && body.m <= Body::tile_rows && body.batch.divisor == 1);
    }
  }

  WF_DEVICE void fetch(int slot, Barrier* landed, const Job& job, int k) const {
    auto& buffer = shared.buffers[slot];
    WF_UNROLL for (int i = 0; i < Body::a_panels; ++i) {
      fetch_a(buffer.a[i], landed, job, k / parts + i * panel_width);
    }
    WF_UNROLL for (int i = 0; i < Body::b_panels; ++i) {
      fetch_b(buffer.b[i], landed, job, k + i * panel_width);
    }
  }

  WF_DEVICE void produce(int warp) const {
    Cursor<depth> next;
    const auto is_own = [&] { return !shares_producing || next.slot % 4 == warp; };
    WF_NO_UNROLL for (int number = first_tile; number < body.tiles; number += body.clusters) {
      const Job tile = job(number);
      WF_NO_UNROLL for (int step = 0; step < tile.steps; ++step, next.advance()) {
        if (!is_own()) continue;
        Barrier* landed = shared.ring.begin_filling(next, body.step_bytes);
        fetch(next.slot, landed, tile, tile.first_k + step * Body::step_k);
      }
    }
    // The other block's releases must still find this one here.
    WF_NO_UNROLL for (int i = 0; i < depth; ++i, next.advance()) {
      if (is_own()) shared.ring.wait_until_free(next);
    }
  }

  /// Calls `consume(warpgroup, ring)`. `warps` of each block read each buffer.
  WF_DEVICE void run(int, auto consume) const
    requires(!Body::warp_specialized)
  {
    Multistage<MatmulBlock> ring{*this};
    ring.template start<depth>();
    consume(warp() / 4, ring);
    wait_for_copies();
  }

  WF_DEVICE void run(int warps, auto consume) const
    requires(Body::warp_specialized)
  {
    set_up_barriers([&] {
      shared.ring.initialize(warps * body.cluster);
      for (Barrier& turn : shared.turns) initialize(&turn, 128);
    });
    if (body.cluster > 1) cluster_arrive(), cluster_wait();

    const unsigned own_warp = warp_index();
    const int warpgroup = own_warp / 4;
    if (warpgroup == 0) {
      give_up_registers<24>();
      if ((shares_producing ? lane_index() : thread_index()) == 0) produce(own_warp);
    } else {
      take_registers<240>();
      consume(warpgroup - 1, shared.ring);
    }
  }
};

}  // namespace wf
