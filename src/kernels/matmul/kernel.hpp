// The matmul family's Kernel: which products it takes, and in what tiles.
#pragma once

#include <optional>

#include "graph/slide.hpp"
#include "kernels/matmul/prologue.hpp"
#include "math/products.hpp"

namespace warpfuse {

/// In an implicit product, operand `a` is images, as [pixels, groups * channels]. It stands for
/// their patches, [groups, pixels, taps * columns], which are never stored.
struct ImplicitPatches {
  std::vector<Slide> slides;
  std::int64_t channels = 0;  // of a tap, without the zeros that fill its last step
  bool flipped = false;       // the last tap comes first
  bool transposed = false;    // k is the pixels
  bool operator==(const ImplicitPatches&) const = default;

  std::int64_t columns() const { return (channels + 63) / 64 * 64; }
};

/// The height of the tiles that a table of grouped rows lists, unless a prologue takes fewer.
constexpr int group_tile_rows = 128;

struct MatmulConfig {
  kind::Matmul how;
  bool gated = false;  // `control` is one float; if that is zero, the work is skipped
  /// Split-K: k is cut into this many parts, whose wide sums lie along a new first axis.
  int splits = 1;
  /// bfloat16 splitting. With 3, k holds 64 values rounded to bfloat16, then 64 of what that left
  /// of them, then 64 of what the second rounding left, and then the next 64 values.
  int pieces = 1;
  std::optional<ImplicitPatches> patches = {};
  /// If there is one, the operand on that side is its codes.
  std::shared_ptr<const Prologue> prologue = nullptr;
  int prologue_side = 0;
  int group_height = group_tile_rows;
  bool operator==(const MatmulConfig&) const = default;
};

/// By side: a's, then b's. All but the values may be null.
struct MatmulOperands {
  std::array<NodePtr, 2> values;
  std::array<NodePtr, 2> scales;
  NodePtr control;
  Nodes arrays = {};  // a prologue's

  static MatmulOperands of(const Node& kernel);
  bool are_quantized(DType result) const {
    return scales[0] || scales[1] || values[0]->dtype != result || values[1]->dtype != result;
  }
};

NodePtr matmul_node(const MatmulConfig& config, DType dtype, const Shape& shape,
                    const MatmulOperands& operands, const Gpu& gpu);
/// A Matmul node, or a reshape of one, as that Kernel.
Expr as_kernel(const Expr& product, const Gpu& gpu, const std::optional<Expr>& gate = std::nullopt,
               int pieces = 1);

/// Whether the node is such a Kernel, and one that our skeletons compute. Others go to cuBLASLt.
inline bool has_matmul_kernel(const Node& node) {
  return config_of<MatmulConfig>(node) != nullptr && kernel_info(node)->takes_epilogue;
}

struct MatmulShape {
  std::int64_t splits = 1;  // of k
  std::int64_t batch = 1;
  std::int64_t m = 0, n = 0, k = 0;  // if k is grouped, the mean of the groups'
  kind::Matmul::Control control{};
  bool gated = false;
  std::int64_t groups = 1;  // of rows
  int group_height = 0;

  bool promotes = false;               // it takes promoting_matmul.cuh
  const Prologue* prologue = nullptr;  // with one, it takes prologue_matmul.cuh
  int step_k = 64;
  int a_panels = 1, b_panels = 1;  // in a step, with the kernel's sides
  /// The side that must be the kernel's columns, if there is no choice.
  std::optional<Body::Side> fixed_columns;
  bool implicit = false;
  double unstored = 0;  // by how many elements an implicit product's patches exceed its images

  explicit MatmulShape(const Node& product);

  /// The side that a reduction runs along, if it covers exactly one.
  std::optional<Body::Side> reduced_side(const Broadcast& space) const;
  /// Steps in each part of k.
  std::int64_t k_steps() const;
  /// These two are of the kernel's sides.
  bool groups_rows() const {
    return control == kind::Matmul::Control::groups_rows && prologue == nullptr;
  }
  bool groups_columns() const {
    return control == kind::Matmul::Control::groups_rows && prologue != nullptr;
  }
  /// Whether a block's warps lie one below the other, and all work on the same tile.
  bool cooperates() const { return promotes || prologue != nullptr; }
  /// Even with padded rows, an odd length gets a library kernel of a sixth of the speed.
  bool suits_cublas() const { return k % 8 == 0 && n % 8 == 0 && !implicit && prologue == nullptr; }
  /// Whether cuBLASLt is an option, for a product that our kernels take too.
  bool may_use_cublas(const Gpu& gpu) const { return suits_cublas() && !gpu.avoids_libraries; }
  /// Whether a cluster's tiles lie side by side and share A, and not one above the other.
  bool shares_a(int tile_rows) const { return groups_rows() || (implicit && m <= tile_rows); }
  /// The products of whole panels that a step takes.
  int panel_matmuls() const {
    return prologue != nullptr ? b_panels : a_panels * (a_panels + 1) / 2;
  }
};

/// Whether the kernel reads operand 0 or 1 as the rows of its transpose; none if either way will
/// do.
std::optional<bool> reads_transposed(const Node& product, int operand);

struct Tile {
  int rows = 0;
  int columns = 0;  // of all products together
  int cluster = 1;
  int warps = 8;  // that multiply
};

/// A block's buffers in shared memory.
struct RingSize {
  int depth = 0;
  int shared_bytes = 0;  // with all else that the block keeps there
  int resident = 1;      // blocks on an SM
};
RingSize ring_for(const MatmulShape& shape, const Tile& tile, const Gpu& gpu);
/// The columns of a warp's accumulators. With mma.sync, the warps lie in two rows, unless they
/// cooperate.
inline int slab_columns(const MatmulShape& shape, const Tile& tile, const Gpu& gpu) {
  return gpu.warp_specializes() || shape.cooperates() ? tile.columns
                                                      : tile.columns / (tile.warps / 2);
}

/// What an epilogue asks of a tile.
struct EpilogueNeeds {
  int products = 1;
  bool whole_panels = false;    // each product's columns are a multiple of 64
  int work = 0;                 // instructions for each element
  int registers = 0;            // beyond those of the simplest epilogue
  double bytes = 0;             // that it reads and writes
  int streams = 0;              // arrays of those that are as large as the product
  bool splits_sectors = false;  // an operand's rows start in the middle of one, which slows TMA
  bool a_transposed = false, b_transposed = false;  // its boxes are then 64 lines wide
};

/// The places for a cluster's tiles in one matrix.
struct ClusterGrid {
  std::int64_t down = 0, across = 0;
};
ClusterGrid grid_of(const MatmulShape& shape, const Tile& tile, int products);

/// Each tile that would not spill, with its predicted clocks.
std::vector<std::pair<Tile, double>> tiles_for(const MatmulShape& shape, const EpilogueNeeds& needs,
                                               const Gpu& gpu);
/// For cuBLASLt, where the product suits it.
double library_clocks(const MatmulShape& shape, const Gpu& gpu);
/// For the product alone, in whichever kernel would take it.
double bare_clocks(const MatmulShape& shape, DType stored, const Gpu& gpu);
/// For the product alone, in our kernel with its best splits. Infinite if no tile fits.
double own_clocks(const MatmulShape& shape, const Gpu& gpu);
/// The choice of storing the product, and running its epilogue as another family's kernel.
std::optional<Choice> epilogue_apart(const Task& task, const Body& epilogue);
/// Into how many splits k should be cut, so that a product with few tiles still fills the GPU.
int choose_splits(const MatmulShape& shape, const Gpu& gpu);

}  // namespace warpfuse
