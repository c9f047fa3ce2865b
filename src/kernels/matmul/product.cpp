#include "kernels/matmul/product.hpp"

#include <algorithm>
#include <limits>

#include "graph/blocks.hpp"
#include "graph/products.hpp"
#include "plan/grouped.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The last needs the fewest registers.
std::vector<Tile> menu_for(const ProductShape& shape) {
  if (shape.widens()) return {{128, 128}, {128, 64}};
  if (shape.promotes && (shape.a_panels > 1 || shape.groups_rows())) return {{128, 128}};
  if (shape.promotes) return {{256, 128}, {128, 128}};
  if (shape.groups_rows()) return {{group_tile_rows, 192}, {group_tile_rows, 128}};
  return {{128, 192}, {128, 128}, {64, 128}};
}

// A Hopper in SM clocks, fitted to timings on an H200.
constexpr double multiply_adds_per_clock = 2048;
constexpr double sm_bytes_per_clock = 48;  // what L2 sustains while every SM reads
constexpr double memory_bytes_per_clock = 2200;
constexpr double turn_clocks = 400;
constexpr double launch_clocks = 7000;

double clocks(const ProductShape& shape, const EpilogueNeeds& needs, const Tile& tile,
              const Gpu& gpu) {
  auto [down, across] = grid_of(shape, tile, needs.products);
  down -= std::min(shape.groups, down) / 2;  // about so many entries of a table are empty
  const auto waves =
      ceil_div(shape.parts * shape.batch * down * across * tile.cluster, gpu.sm_count);

  const double area = tile.rows * tile.columns;
  const double a_bytes = 128.0 * shape.a_panels * std::min<double>(tile.rows, shape.m);
  const double b_bytes = 128.0 * shape.b_panels * tile.columns;
  const double fetched =
      shape.groups_rows() ? a_bytes / tile.cluster + b_bytes : a_bytes + b_bytes / tile.cluster;
  const double multiplying = shape.panel_products() * area * 64 / multiply_adds_per_clock;
  const double step = std::max(multiplying, fetched / sm_bytes_per_clock);
  // Moving bytes costs power even when it is hidden, and power is what limits a busy GPU.
  const double loop =
      shape.k_steps() * (step + fetched / sm_bytes_per_clock / 10 + multiplying / 100) +
      turn_clocks;
  // A lone warp on its scheduler issues about every other clock.
  const double epilogue = area / needs.products / 128 * (5 + needs.work) * 2;
  const double computing =
      shape.promotes ? waves * (loop + epilogue / 2)
                     : waves * std::max(loop, (loop + epilogue) / 2 + turn_clocks) + epilogue;
  const double operands = 128.0 / shape.step_k * shape.batch * shape.k *
                          (shape.m * shape.a_panels + shape.n * shape.b_panels * needs.products);
  return std::max(computing, operands / memory_bytes_per_clock + computing / 16);
}

std::pair<Tile, double> best_tile(const ProductShape& shape, const EpilogueNeeds& needs,
                                  const Gpu& gpu) {
  const std::vector<Tile> menu = menu_for(shape);
  std::pair best{menu.back(), std::numeric_limits<double>::infinity()};
  for (Tile tile : menu) {
    const int sums = tile.rows * tile.columns / (shape.promotes ? 256 : 128);
    if (needs.whole_panels && tile.columns / needs.products % 64 != 0) continue;
    if (sums > 64 && sums + needs.registers > 216) continue;  // it would spill
    for (tile.cluster = 1; tile.cluster <= std::min(2, gpu.max_cluster()); ++tile.cluster) {
      const double time = clocks(shape, needs, tile, gpu);
      if (time < best.second) best = {tile, time};
    }
  }
  return best;
}

bool is_byte(const NodePtr& operand) { return itemsize(operand->dtype) == 1; }

/// Whether tensor cores take the operands as they are, with at most one scale in a step of k.
bool takes_operands(const Node& node) {
  const NodePtr &a = node.operands[0], &b = node.operands[1];
  const auto control = node.as<kind::Matmul>()->control;
  for (const int side : {0, 1}) {
    const DType dtype = node.operands[side]->dtype;
    if (itemsize(dtype) > 2 || (!is_float(dtype) && dtype != int8)) return false;
    const Node* scales = Product::operand(node, Product::first_scales + side);
    if (scales == nullptr) continue;
    const std::int64_t blocks = scales->shape[scales->shape.size() - 1 - side];
    if ((!is_byte(a) && !is_byte(b)) || (blocks > 1 && block_length(a->shape.back(), blocks) < 128))
      return false;
  }
  if (is_byte(a) != is_byte(b)) return control == kind::Matmul::Control::none;
  return is_byte(a) ? is_float(a->dtype) == is_float(b->dtype) : a->dtype == b->dtype;
}

}  // namespace

ProductShape::ProductShape(const Node& product)
    : parts(product.as<kind::Matmul>()->parts),
      m(product.shape[product.shape.size() - 2]),
      n(product.shape.back()),
      k(product.operands[0]->shape.back()) {
  batch = product.size() / parts / m / n;
  const auto& how = *product.as<kind::Matmul>();
  const bool a_bytes = is_byte(product.operands[0]), b_bytes = is_byte(product.operands[1]);
  control = how.control;
  promotes = how.pieces > 1 || ((a_bytes || b_bytes) && is_float(product.dtype));
  step_k = a_bytes || b_bytes ? 128 : 64 * how.pieces;
  a_panels = how.pieces;
  b_panels = a_bytes != b_bytes ? 2 : how.pieces;
  if (widens()) fixed_columns = a_bytes ? Body::Side::columns : Body::Side::rows;
  if (control == kind::Matmul::Control::groups_k) k = ceil_div(k, batch);
  if (groups_rows()) {
    groups = product.operands[1]->shape[0];
    fixed_columns = Body::Side::columns;
  }
}

std::optional<Body::Side> ProductShape::reduced_side(const Spread& space) const {
  if (smaller_size(space) == larger_size(space)) return std::nullopt;
  if (space == spread_of({{batch * m, false}, {n, true}})) return Body::Side::columns;
  if (space == spread_of({{batch, false}, {m, true}, {n, false}})) return Body::Side::rows;
  return std::nullopt;
}

std::int64_t ProductShape::k_steps() const { return ceil_div(ceil_div(k, step_k), parts); }

bool has_matmul_kernel(const Node& node, const Gpu& gpu) {
  if (!node.is<kind::Matmul>() || !gpu.fuses_products() || !takes_operands(node)) {
    return false;
  }
  const ProductShape shape(node);
  // Coordinates and tile numbers are 32-bit, and a tile is never shared by several matrices.
  const std::int64_t tiles = shape.batch * ceil_div(shape.m, 64) * ceil_div(shape.n, 32);
  return std::max({shape.m, shape.n, node.operands[0]->shape.back(),
                   tiles + shape.groups * ceil_div(shape.n, 32)}) < 1 << 30 &&
         (shape.batch == 1 || shape.control == kind::Matmul::Control::groups_k ||
          shape.m * shape.n >= 1024);
}

std::optional<bool> reads_transposed(const Node& product, int operand) {
  using enum kind::Matmul::Control;
  const auto control = product.as<kind::Matmul>()->control;
  // Tensor cores transpose only 16-bit tiles, and a copy starts anywhere only across its rows.
  if (is_byte(product.operands[0]) || is_byte(product.operands[1])) return operand == 1;
  if (control == groups_k) return operand == 0;
  return control == groups_rows && operand == 0 ? std::optional(false) : std::nullopt;
}

ClusterGrid grid_of(const ProductShape& shape, const Tile& tile, int products) {
  const std::int64_t down = ceil_div(shape.m, tile.rows);
  const std::int64_t across = ceil_div(shape.n, tile.columns / products);
  if (!shape.groups_rows()) return {ceil_div(down, tile.cluster), across};
  return {most_group_tiles(shape.m, shape.groups, tile.rows), ceil_div(across, tile.cluster)};
}

Tile choose_tile(const ProductShape& shape, const EpilogueNeeds& needs, const Gpu& gpu) {
  return best_tile(shape, needs, gpu).first;
}

int choose_parts(ProductShape shape, const Gpu& gpu) {
  if (shape.control != kind::Matmul::Control::none) return 1;
  if (shape.fixed_columns == Body::Side::rows) std::swap(shape.m, shape.n);
  std::pair best{1, best_tile(shape, {}, gpu).second};
  const std::int64_t steps = shape.k_steps();
  const std::int64_t tiles = shape.batch * ceil_div(shape.m, 128) * ceil_div(shape.n, 192);
  for (shape.parts = 2; shape.parts <= std::min(steps / 4, gpu.sm_count / tiles); ++shape.parts) {
    const double partial_bytes = 8.0 * shape.parts * shape.batch * shape.m * shape.n;
    const double time =
        best_tile(shape, {}, gpu).second + launch_clocks + partial_bytes / memory_bytes_per_clock;
    if (time < best.second) best = {static_cast<int>(shape.parts), time};
  }
  return best.first;
}

}  // namespace warpfuse
