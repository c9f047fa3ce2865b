#include "kernels/matmul/matmul.hpp"

#include <algorithm>

#include "kernels/reduce/reduce.hpp"
#include "kernels/reduce/rows.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

constexpr int threads = 384;
constexpr int row_bytes = 128;
constexpr int chunk_columns = 32;
/// Shared memory besides the ring's buffers: eight chunks, and barriers.
constexpr int other_shared_bytes = 8 * 2368 + 256;
constexpr int max_depth = 12;
constexpr int band_rows = 16;  // of tiles
/// A heavier epilogue is not unrolled: it gains little, and compiles slowly.
constexpr int max_light_work = 40;
/// Nor is one with more inputs, since unrolling holds those of two chunks at once.
constexpr int max_light_registers = 40;

int first_axis(const Body& body, Body::Side side) {
  return static_cast<int>(std::ranges::find(body.axes, side, &Body::Axis::side) -
                          body.axes.begin());
}

Packing epilogue_packing(const Body& body, const ProductShape& shape) {
  const bool reduces = body.reduced_axes() != 0;
  const bool streams = body.streams(body.main);
  Packing packing{.lanes = streams ? std::min(vector_lanes(body), 8) : 8,
                  .index = index_type(body)};
  if (reduces) packing.lanes = std::max(packing.lanes, 4);  // fewer lanes need more totals
  const bool partial = body.axes[body.inner].length % packing.lanes != 0;

  // A pack must not straddle two axes. And where rows are not aligned, a warp's single elements
  // still lie side by side, which its partial packs would not. A group starts at any row.
  const bool straddles = partial && first_axis(body, body.axes[body.inner].side) != body.inner;
  const Access& main = *body.values[body.main].access();
  const bool vectors = main.index.strides[body.inner] == 1 && packing.aligns(body, main);
  const bool down_groups = shape.groups_rows() && body.axes[body.inner].side == Body::Side::rows;
  if (straddles || down_groups || (!reduces && !vectors)) packing.lanes = 1;
  packing.ragged = partial || shape.n % chunk_columns != 0;
  return packing;
}

EpilogueNeeds needs_of(const Body& body, const Packing& packing, const Factors& factors) {
  const int products = static_cast<int>(factors.right.size());
  EpilogueNeeds needs{.products = products,
                      .whole_panels = products > 1 && factors.right[0].row_major,
                      .work = work_per_point(body) + (packing.lanes == 1 ? 12 : 0),
                      .registers = 16 * (products - 1) + (packing.index == int64 ? 8 : 0)};
  for (const ValueId id : body.all<value::Load>()) {
    if (body.varies(id))
      needs.registers += (body.streams(id) ? 4 : 2) * itemsize(body.values[id].access()->dtype);
  }
  if (body.reduced_axes() != 0) {
    needs.work += 4 * static_cast<int>(body.all<value::Reduced>().size());
    needs.registers += totals_bytes_per_row(body) * 4 / packing.lanes;
  }
  return needs;
}

/// Returns the number of clusters to launch.
std::int64_t describe_order(KernelArguments& arguments, const ProductShape& shape, const Tile& tile,
                            const ClusterGrid& grid, const Gpu& gpu) {
  const auto [down, across] = grid;
  const std::int64_t height = std::min<std::int64_t>(
      band_rows * 128 / std::max(tile.rows, 128) / (shape.groups_rows() ? 1 : tile.cluster), down);
  const std::int64_t tiles = shape.parts * shape.batch * down * across;
  const std::int64_t clusters = std::min<std::int64_t>(tiles, gpu.sm_count / tile.cluster);
  arguments.number("cluster", int32, tile.cluster);
  arguments.number("clusters", int32, clusters);
  arguments.number("tiles", int32, tiles);
  arguments.divider("matrix_tiles", int32, down * across);
  arguments.band_order("order", down, height, across);
  return clusters;
}

/// For reports.
std::string precision_of(const Node& product) {
  const auto& how = *product.as<kind::Matmul>();
  const DType a = product.operands[0]->dtype, b = product.operands[1]->dtype;
  if (how.method != kind::Matmul::Method::emulated) {
    return a == b ? std::string(name(a)) : fmt::format("{} by {}", name(a), name(b));
  }
  if (a == int8) return fmt::format("{} bits, from int8 residues", how.bits);
  return fmt::format("{} bits, from {} bfloat16 piece{}", how.bits, how.pieces,
                     how.pieces > 1 ? "s" : "");
}

/// Makes the side that is paired or reduced the columns, using (a b)^T = b^T a^T.
void orient(Body& body, ProductShape& shape, Factors& factors) {
  std::optional<bool> swap;
  if (shape.fixed_columns) swap = shape.fixed_columns == Body::Side::rows;
  if (factors.left.size() + factors.right.size() > 2) swap = factors.left.size() > 1;
  for (const Body::Axis& axis : body.axes) {
    if (axis.reduced) swap = axis.side == Body::Side::rows;
  }
  if (!arrange_epilogue(body, swap)) return;
  std::swap(shape.m, shape.n);
  factors.transpose();
}

}  // namespace

std::vector<Step> matmul_steps(Body& body, const Node& product, Factors factors, const Gpu& gpu,
                               Workspace& workspace) {
  ProductShape shape(product);
  orient(body, shape, factors);
  const Packing packing = epilogue_packing(body, shape);
  const EpilogueNeeds needs = needs_of(body, packing, factors);
  const Tile tile = choose_tile(shape, needs, gpu);
  const int buffer_bytes = (tile.rows * shape.a_panels + tile.columns * shape.b_panels) * row_bytes;
  const int depth =
      std::min((gpu.shared_bytes_per_block - other_shared_bytes) / buffer_bytes, max_depth);
  const std::int64_t across = ceil_div(shape.n, tile.columns / needs.products);

  Shape lengths;
  for (const Body::Axis& axis : body.axes) lengths.push_back(axis.length);
  Source source(body, packing, lengths);
  source.resident_blocks = 1;
  if (!packing.ragged)
    source.masked_axes = (AxisSet{1} << first_axis(body, Body::Side::columns)) - 1;
  source.constant("kept_rank", body.kept_rank);
  source.constant("first_row_axis", first_axis(body, Body::Side::rows));
  source.constant("first_column_axis", first_axis(body, Body::Side::columns));
  source.constant("products", needs.products);
  source.constant("tile_rows", tile.rows);
  source.constant("tile_columns", tile.columns);
  source.constant("depth", depth);
  source.flag("light", needs.work <= max_light_work && needs.registers <= max_light_registers);
  source.constant("step_k", shape.step_k);
  source.constant("a_panels", shape.a_panels);
  source.constant("b_panels", shape.b_panels);
  factors.describe(source, shape, tile);
  KernelArguments& arguments = source.arguments;
  arguments.divider("batch", int32, shape.batch);
  arguments.number("m", int32, shape.m);
  arguments.number("n", int32, shape.n);
  arguments.number("k_steps", int32, shape.k_steps());
  const ClusterGrid grid = grid_of(shape, tile, needs.products);
  const std::int64_t clusters = describe_order(arguments, shape, tile, grid, gpu);

  std::vector<Step> steps(1);
  steps[0] = {
      .family = "matmul",
      .bytes = factors.bytes + body.bytes(),
      .flops = 2 * shape.batch * shape.m * shape.n * (shape.k / shape.a_panels) * needs.products +
               body.flops(),
      .demands = demands_of(body),
      .tiles = shape.parts * shape.batch * grid.down * grid.across * tile.cluster,
      .precision = precision_of(product)};
  steps[0].demands.tensor_cost = 64.0 * shape.a_panels * shape.panel_products() / shape.step_k;
  if (shape.control == kind::Matmul::Control::gate)
    steps[0].gate = {*factors.control, body.bytes()};
  if (body.reduced_axes() != 0) {
    const std::int64_t bytes = across * shape.batch * shape.m * totals_bytes_per_row(body);
    const Address partials = workspace.scratch(bytes);
    arguments.from_slot("partials", "char*", partials);
    steps[0].bytes += bytes;
    steps[0].reason = "many tiles share each row, and leave partial totals";
    steps.push_back(merging_step(body, partials, across));
  }
  print_rows(source);
  print_passes(source, ", const PerLane<float, lanes>* sums");
  const std::string skeleton = shape.promotes ? "promoting_matmul" : "matmul";
  KernelCall call = source.finish(skeleton, "run_" + skeleton, threads);
  call.launch = {clusters * tile.cluster, threads, tile.cluster,
                 depth * buffer_bytes + other_shared_bytes};
  steps[0].call = std::move(call);
  return steps;
}

}  // namespace warpfuse
