#include "kernels/matmul/kernel.hpp"

#include <algorithm>
#include <limits>
#include <ranges>

#include "graph/views.hpp"
#include "kernels/matmul/cublas.hpp"
#include "kernels/matmul/rewrites.hpp"
#include "kernels/tiled.hpp"
#include "math/blocks.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The last needs the fewest registers.
std::vector<Tile> menu_for(const MatmulShape& shape, const Gpu& gpu) {
  if (shape.groups_columns()) return {{128, shape.group_height}};
  if (shape.prologue != nullptr) return {{128, 128}, {128, 64}, {128, 32}};
  if (!gpu.warp_specializes()) {
    if (shape.promotes) return {{128, 128}};
    static_assert(group_tile_rows == 128);
    std::vector<Tile> menu{{128, 256}, {128, 128, 1, 4}, {128, 128}};
    if (!shape.groups_rows()) menu.push_back({64, 128, 1, 4});
    return menu;
  }
  if (shape.promotes && (shape.a_panels > 1 || shape.groups_rows())) return {{128, 128}};
  if (shape.promotes) return {{256, 128}, {128, 128}};
  if (shape.groups_rows()) return {{group_tile_rows, 192}, {group_tile_rows, 128}};
  // A convolution often has few filters and many pixels.
  if (shape.implicit) return {{192, 128}, {128, 192}, {256, 64}, {64, 192}, {128, 128}, {64, 128}};
  return {{128, 192}, {128, 128}, {64, 128}};
}

// A Hopper in SM clocks, fitted to timings on an H200.
constexpr double multiply_adds_per_clock = 2048;
constexpr double sm_bytes_per_clock = 48;  // what L2 sustains while every SM reads
constexpr double turn_clocks = 400;
constexpr double prologue_instructions_per_clock = 96;

/// For 64 values of k. mma.sync runs at half of wgmma's rate, and only if shared memory keeps up:
/// each warp reads its own copy of the operands, 128 bytes in a clock.
double multiplying_clocks(const MatmulShape& shape, const Tile& tile, const Gpu& gpu) {
  const double by_wgmma = tile.rows * tile.columns * 64 / multiply_adds_per_clock;
  if (gpu.warp_specializes()) return by_wgmma;
  const int columns = slab_columns(shape, tile, gpu),
            rows = tile.rows * tile.columns / columns / tile.warps;
  const int reading = tile.warps * (rows + columns) + tile.rows + tile.columns;
  // With one warp to a scheduler, nothing hides its waits.
  const bool is_alone = tile.warps * ring_for(shape, tile, gpu).resident < 8;
  return (2 * by_wgmma + 0.25 * reading) * (is_alone ? 1.15 : 1);
}

double clocks(const MatmulShape& shape, const EpilogueNeeds& needs, const Tile& tile,
              const Gpu& gpu) {
  auto [down, across] = grid_of(shape, tile, needs.products);
  std::int64_t& entries = shape.groups_columns() ? across : down;
  entries -= std::min(shape.groups, entries) / 2;  // about so many of a table's are empty
  if (shape.groups_columns()) across = std::max(across, std::min(shape.groups, shape.n));
  const auto waves =
      ceil_div(shape.splits * shape.batch * down * across * tile.cluster, gpu.sm_count);

  const double area = tile.rows * tile.columns;
  const double a_bytes = 128.0 * shape.a_panels * std::min<double>(tile.rows, shape.m);
  const double b_bytes = 128.0 * shape.b_panels * tile.columns;
  const double fetched = (shape.shares_a(tile.rows) ? a_bytes / tile.cluster + b_bytes
                                                    : a_bytes + b_bytes / tile.cluster) *
                         (needs.splits_sectors ? 2 : 1);
  const double multiplying = shape.panel_matmuls() * multiplying_clocks(shape, tile, gpu);
  double step = std::max(multiplying, fetched / sm_bytes_per_clock);
  if (shape.prologue != nullptr) {  // the two overlap only in part
    const double unpacking =
        tile.rows * shape.step_k * shape.prologue->work / prologue_instructions_per_clock;
    step = std::max(step, unpacking) + std::min(multiplying, unpacking) / 3;
  }
  // Moving bytes costs power even when it is hidden, and power is what limits a busy GPU.
  const double loop =
      shape.k_steps() * (step + fetched / sm_bytes_per_clock / 10 + multiplying / 100) +
      turn_clocks;
  // A lone warp on its scheduler issues about every other clock.
  const double epilogue = area / needs.products / 128 * (5 + needs.work) * 2;
  const bool overlaps =
      !shape.cooperates() && (gpu.warp_specializes() || ring_for(shape, tile, gpu).resident > 1);
  const double computing =
      !overlaps ? waves * (loop + epilogue / 2)
                : waves * std::max(loop, (loop + epilogue) / 2 + turn_clocks) + epilogue;
  const double operands =
      128.0 / shape.step_k * shape.batch * shape.k *
          (shape.m * shape.a_panels + shape.n * shape.b_panels * needs.products) -
      2 * shape.unstored;
  return std::max(computing, memory_clocks(operands + needs.bytes) + computing / 16);
}

double best_clocks(const MatmulShape& shape, const Gpu& gpu, double result_bytes = 0) {
  return std::ranges::min(tiles_for(shape, {.bytes = result_bytes}, gpu) | std::views::values);
}

bool is_byte(const NodePtr& operand) { return itemsize(operand->dtype) == 1; }

/// Whether tensor cores take the operands as they are, with at most one scale in a step of k.
bool takes_operands(const Node& node, const Gpu& gpu) {
  const NodePtr &a = node.operands[0], &b = node.operands[1];
  const auto control = config_of<MatmulConfig>(node)->how.control;
  for (const int side : {0, 1}) {
    const DType dtype = node.operands[side]->dtype;
    if (itemsize(dtype) > 2 || (!is_float(dtype) && dtype != int8)) return false;
    const NodePtr scales = MatmulOperands::of(node).scales[side];
    if (scales == nullptr) continue;
    const std::int64_t blocks = scales->shape[scales->shape.size() - 1 - side];
    if ((!is_byte(a) && !is_byte(b)) || (blocks > 1 && block_length(a->shape.back(), blocks) < 128))
      return false;
  }
  if (is_byte(a) != is_byte(b)) return control == kind::Matmul::Control::none;
  if (!is_byte(a) || !is_float(a->dtype)) return a->dtype == b->dtype;
  return is_float(b->dtype) && gpu.multiplies_fp8();
}

/// Off Hopper, our kernels have not been timed beside cuBLASLt. So they take only what it has no
/// fast kernel for, and products whose result costs much to store and read again.
bool is_clear_gain(const Node& node, const MatmulShape& shape, const Gpu& gpu) {
  constexpr double flops_per_byte = 160;  // an A100's, and about an RTX 4090's
  constexpr double least_share = 0.15;    // of the product's time
  if (gpu.has_tcgen05()) return false;
  if (!shape.suits_cublas() || shape.control != kind::Matmul::Control::none ||
      MatmulOperands::of(node).are_quantized(node.dtype)) {
    return true;
  }
  const double results = 1.0 * shape.m * shape.n;
  const double in_bytes = std::max(2 * results * shape.k / flops_per_byte,
                                   2 * results + 2.0 * (shape.m + shape.n) * shape.k);
  return 4 * results >= least_share * in_bytes;
}

bool fits_skeleton(const Node& node, const Gpu& gpu) {
  if (config_of<MatmulConfig>(node)->patches) return true;  // see `suits_implicit_product`
  const MatmulShape shape(node);
  if (shape.prologue == nullptr || shape.prologue->only_widens) {
    if (!takes_operands(node, gpu)) return false;
    if (!gpu.warp_specializes() && !gpu.portable && !is_clear_gain(node, shape, gpu)) return false;
  }
  // Coordinates and tile numbers are 32-bit, and a tile is never shared by several matrices.
  const std::int64_t tiles = shape.batch * ceil_div(shape.m, 64) * ceil_div(shape.n, 32);
  return std::max({shape.m, shape.n, shape.k, node.operands[0]->shape.back(),
                   tiles + shape.groups * ceil_div(shape.n, 32)}) < 1 << 30 &&
         (shape.batch == 1 || shape.control == kind::Matmul::Control::groups_k ||
          shape.m * shape.n >= 1024);
}

}  // namespace

MatmulOperands MatmulOperands::of(const Node& kernel) {
  const auto at = std::bind_front(operand_at, std::cref(kernel));
  MatmulOperands operands{{at("a"), at("b")}, {at("a_scales"), at("b_scales")}, at("control")};
  if (const auto& prologue = config_of<MatmulConfig>(kernel)->prologue)
    operands.arrays.assign(kernel.operands.end() - std::ssize(prologue->arrays),
                           kernel.operands.end());
  return operands;
}

NodePtr matmul_node(const MatmulConfig& config, DType dtype, const Shape& shape,
                    const MatmulOperands& operands, const Gpu& gpu) {
  const auto& [values, scales, control, arrays] = operands;
  Ported ports{{{"a"}, values[0]},
               {{"b"}, values[1]},
               {{"a_scales"}, scales[0]},
               {{"b_scales"}, scales[1]},
               {{"control"}, control}};
  for (const NodePtr& array : arrays) ports.push_back({{"prologue"}, array});
  KernelInfo info{.name = config.patches ? "convolution" : "matmul", .noun = "a product"};
  const NodePtr draft = kernel_node(info, config, dtype, shape, ports);
  info.takes_epilogue = fits_skeleton(*draft, gpu);
  if (config.splits > 1) info.ends_group = "k is cut into parts, to fill the GPU";
  if (!info.takes_epilogue) {
    info.ends_group = "a library call fuses with nothing";
    info.can_write = [](const Node& node, const Buffer& to) {
      return as_result(to, node.shape).has_value();
    };
  }
  for (const int side : {0, 1}) {
    const auto turned = info.takes_epilogue ? reads_transposed(*draft, side) : std::nullopt;
    Port &own = ports[side].first, &of_scales = ports[2 + side].first;
    own.reader = !info.takes_epilogue ? &matrix_reader : turned ? &tma_row_reader : &tma_reader;
    own.transposed = turned.value_or(false);
    if (!scales[side]) continue;
    // A step reads one scale for each line. They should lie side by side where there are many,
    // unless k is so short that all of a tile's stay in L1.
    const bool many = scales[side]->shape.end()[side - 2] > 1024 && values[0]->shape.back() > 2048;
    of_scales.reader = many ? &matrix_row_reader : &matrix_reader;
    of_scales.transposed = side == 0;
  }
  return kernel_node(info, config, dtype, shape, ports);
}

Expr as_kernel(const Expr& product, const Gpu& gpu, const std::optional<Expr>& gate, int pieces) {
  const NodePtr whole = product.node();
  const Node& node = whole->is<kind::Reshape>() ? *whole->operands[0] : *whole;
  if (!node.is<kind::Matmul>()) return product;  // it is empty
  const Product parts = Product::of(node);
  const auto of = [](const std::optional<Expr>& x) { return x ? x->node() : nullptr; };
  const MatmulOperands operands{{node.operands[0], node.operands[1]},
                                {of(parts.a.scales), of(parts.b.scales)},
                                of(gate ? gate : parts.control)};
  MatmulConfig config{parts.how, gate.has_value(), 1, pieces};
  for (const int side : {0, 1}) {
    const Expr codes = side == 0 ? parts.a.values : parts.b.values.mT();
    const DType other = node.operands[1 - side]->dtype;
    if (itemsize(codes.dtype()) != 1 || itemsize(other) != 2) continue;
    config.prologue = std::make_shared<const Prologue>(Prologue::widening(codes, other));
    config.prologue_side = side;
  }
  return Expr(reshape(matmul_node(config, node.dtype, node.shape, operands, gpu), whole->shape));
}

MatmulShape::MatmulShape(const Node& product)
    : splits(config_of<MatmulConfig>(product)->splits),
      m(product.shape[product.shape.size() - 2]),
      n(product.shape.back()),
      k(product.operands[0]->shape.back()) {
  batch = product.size() / splits / m / n;
  const MatmulConfig& config = *config_of<MatmulConfig>(product);
  const bool of_bytes = is_byte(product.operands[0]) && !config.prologue;
  control = config.how.control;
  gated = config.gated;
  promotes = config.pieces > 1 || (of_bytes && is_float(product.dtype));
  step_k = of_bytes ? 128 : 64 * config.pieces;
  a_panels = b_panels = config.pieces;
  if (config.prologue) {
    prologue = config.prologue.get();
    k = prologue->weights->shape.back();
    step_k = prologue->step_k();
    b_panels = step_k / 64;
    fixed_columns = config.prologue_side == 0 ? Body::Side::columns : Body::Side::rows;
  }
  if (config.patches) {
    implicit = true;
    k = product.operands[1]->shape.end()[-2];
    unstored = std::max(1.0 * batch * m * k - product.operands[0]->size(), 0.0);
  }
  if (control == kind::Matmul::Control::groups_k) k = ceil_div(k, batch);
  if (control == kind::Matmul::Control::groups_rows) {
    groups = product.operands[1]->shape[0];
    group_height = config.group_height;
  }
  if (groups_rows()) fixed_columns = Body::Side::columns;
}

std::optional<Body::Side> MatmulShape::reduced_side(const Broadcast& space) const {
  if (smaller_size(space) == larger_size(space)) return std::nullopt;
  if (space == pattern_of({{batch * m, false}, {n, true}})) return Body::Side::columns;
  if (space == pattern_of({{batch, false}, {m, true}, {n, false}})) return Body::Side::rows;
  return std::nullopt;
}

std::int64_t MatmulShape::k_steps() const { return ceil_div(ceil_div(k, step_k), splits); }

std::optional<bool> reads_transposed(const Node& product, int operand) {
  using enum kind::Matmul::Control;
  const auto control = config_of<MatmulConfig>(product)->how.control;
  // A cotangent is read as images are, so that both gradients share one copy of it.
  if (const auto& patches = config_of<MatmulConfig>(product)->patches)
    return operand == 0 || patches->transposed ? std::optional(false) : std::nullopt;
  // Tensor cores transpose only 16-bit tiles, and a copy starts anywhere only across its rows.
  if (is_byte(product.operands[0]) || config_of<MatmulConfig>(product)->prologue)
    return operand == 1;
  if (control == groups_k) return operand == 0;
  return control == groups_rows && operand == 0 ? std::optional(false) : std::nullopt;
}

ClusterGrid grid_of(const MatmulShape& shape, const Tile& tile, int products) {
  const std::int64_t down = ceil_div(shape.m, tile.rows);
  const std::int64_t across = shape.groups_columns()
                                  ? most_group_tiles(shape.n, shape.groups, tile.columns)
                                  : ceil_div(shape.n, tile.columns / products);
  if (!shape.shares_a(tile.rows)) return {ceil_div(down, tile.cluster), across};
  if (!shape.groups_rows()) return {down, ceil_div(across, tile.cluster)};
  return {most_group_tiles(shape.m, shape.groups, tile.rows), ceil_div(across, tile.cluster)};
}

RingSize ring_for(const MatmulShape& shape, const Tile& tile, const Gpu& gpu) {
  const int other_bytes = tile.warps * 2368 + 256;  // subtiles, and barriers
  const int buffer_bytes = (tile.rows * shape.a_panels + tile.columns * shape.b_panels) * 128;
  const auto bytes = [&](int depth) { return depth * buffer_bytes + other_bytes; };
  const int resident = tile.warps == 4 && gpu.resident_blocks(bytes(2)) > 1 ? 2 : 1;
  int depth = gpu.warp_specializes() ? 12 : 4;
  while (gpu.resident_blocks(bytes(depth)) < resident) --depth;
  return {depth, bytes(depth), resident};
}

std::vector<std::pair<Tile, double>> tiles_for(const MatmulShape& shape, const EpilogueNeeds& needs,
                                               const Gpu& gpu) {
  const std::vector<Tile> menu = menu_for(shape, gpu);
  const auto has_subtiles = [&](const Tile& tile) {
    return slab_columns(shape, tile, gpu) >= 32 * needs.products;
  };
  std::vector<std::pair<Tile, double>> tiles;
  for (Tile tile : menu) {
    const bool shares_tile = shape.cooperates() || !gpu.warp_specializes();
    const int sums = tile.rows * tile.columns / (shares_tile ? 32 * tile.warps : 128);
    if (needs.whole_panels && tile.columns / needs.products % 64 != 0) continue;
    // Of three slabs, two keep their registers while the first one's epilogue runs.
    const int waiting = tile.rows != 192 ? 0 : needs.streams > 1 ? 32 : 16;
    if (sums > 64 && sums + waiting + needs.registers > (gpu.warp_specializes() ? 216 : 184))
      continue;  // it would spill
    if (ring_for(shape, tile, gpu).depth < 2 || !has_subtiles(tile)) continue;
    // Each block must multicast a box in every step, or the other could get a lap ahead of it.
    const bool shares_one_box =
        shape.implicit && (shape.shares_a(tile.rows) ? needs.a_transposed && tile.rows == 64
                                                     : needs.b_transposed && tile.columns == 64);
    const int max_cluster =
        gpu.warp_specializes() && !shares_one_box ? std::min(2, gpu.max_cluster()) : 1;
    for (tile.cluster = 1; tile.cluster <= max_cluster; ++tile.cluster)
      tiles.emplace_back(tile, clocks(shape, needs, tile, gpu));
  }
  if (!tiles.empty()) return tiles;
  const Tile least = *std::find_if(menu.rbegin(), menu.rend(), has_subtiles);
  tiles.emplace_back(least, clocks(shape, needs, least, gpu));
  return tiles;
}

double library_clocks(const MatmulShape& shape, const Gpu& gpu) {
  const double result_bytes = 2.0 * shape.batch * shape.m * shape.n;
  if (!gpu.warp_specializes())  // `portable` is there to run our kernels
    return best_clocks(shape, gpu, result_bytes) * (gpu.portable ? 1.2 : 0.85);
  // Its larger tiles gain 3% along a long k. Along a short one, ping-pong hides more of the stores.
  const double like_ours = best_clocks(shape, gpu, result_bytes) * (shape.k >= 1024 ? 0.97 : 1.05);
  // It has tiles for narrow products too.
  const double multiply_adds = 1.0 * shape.batch * shape.m * shape.n * shape.k;
  const double bytes = 2.0 * shape.batch * shape.k * (shape.m + shape.n) + result_bytes;
  return std::min(like_ours, 1.4 * std::max(multiply_adds / multiply_adds_per_clock / gpu.sm_count,
                                            memory_clocks(bytes)) +
                                 launch_clocks);
}

double bare_clocks(const MatmulShape& shape, DType stored, const Gpu& gpu) {
  const bool is_plain = !shape.cooperates() && shape.control == kind::Matmul::Control::none;
  if (is_plain && itemsize(stored) == 2 && shape.may_use_cublas(gpu))
    return library_clocks(shape, gpu);
  return best_clocks(shape, gpu, 1.0 * shape.batch * shape.m * shape.n * itemsize(stored));
}

/// With their predicted clocks.
static std::pair<int, double> best_splits(MatmulShape shape, const Gpu& gpu) {
  if (shape.fixed_columns == Body::Side::rows) std::swap(shape.m, shape.n);
  std::pair best{1, best_clocks(shape, gpu)};
  if (shape.control != kind::Matmul::Control::none || shape.gated) return best;
  const std::int64_t steps = shape.k_steps();
  std::int64_t tiles = shape.batch * ceil_div(shape.m, 128) * ceil_div(shape.n, 192);
  if (shape.implicit) tiles = shape.batch * ceil_div(shape.m, 256) * ceil_div(shape.n, 192);
  const int least_steps = shape.prologue != nullptr ? 512 / shape.step_k : 4;
  for (shape.splits = 2; shape.splits <= std::min(steps / least_steps, gpu.sm_count / tiles);
       ++shape.splits) {
    const double partial_bytes = 8.0 * shape.splits * shape.batch * shape.m * shape.n;
    const double time = best_clocks(shape, gpu) + launch_clocks + memory_clocks(partial_bytes);
    if (time < best.second) best = {static_cast<int>(shape.splits), time};
  }
  return best;
}

int choose_splits(const MatmulShape& shape, const Gpu& gpu) {
  return best_splits(shape, gpu).first;
}

double own_clocks(const MatmulShape& shape, const Gpu& gpu) {
  const bool fits = ring_for(shape, menu_for(shape, gpu).back(), gpu).depth >= 2;
  return fits ? best_splits(shape, gpu).second : std::numeric_limits<double>::infinity();
}

}  // namespace warpfuse
