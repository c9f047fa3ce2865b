#include "kernels/depthwise/tiles.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "support.hpp"

namespace warpfuse {
namespace {

/// Beyond this, an axis's taps are a loop.
constexpr std::int64_t max_unrolled_span = 32;
/// With more taps, a warp's loads of [filters, taps] touch too many lines.
constexpr std::int64_t max_scattered_taps = 9;
/// For a tile's values. Three blocks then fit an SM.
constexpr std::int64_t max_tile_registers = 144;
constexpr std::int64_t max_unrolled_products = 1024;
/// Each also takes registers for its address.
constexpr std::int64_t max_tile_loads = 64;

bool can_unroll(const TiledAxis& axis) {
  return (axis.taps - 1) * axis.dilation < max_unrolled_span &&
         axis.spread <= nn::max_unrolled_stride;
}

/// With tiles of one output.
DepthwiseTiles untiled(const nn::Depthwise& conv) {
  DepthwiseTiles tiles{.images = conv.images};
  const std::size_t missing = tiles.axes.size() - conv.slides.size();
  for (std::size_t i = 0; i < conv.slides.size(); ++i) {
    const Slide& given = conv.slides[i];
    TiledAxis& axis = tiles.axes[missing + i];
    axis = {conv.first_pixel_axis() + static_cast<int>(i), given.inputs, given.outputs, given.taps};
    (conv.transposed ? axis.spread : axis.stride) = given.stride;
    axis.dilation = given.taps > 1 ? given.dilation : 1;
    axis.before = conv.transposed ? (given.taps - 1) * axis.dilation - given.before : given.before;
  }
  // The images of a batch share their weights as rows would.
  if (TiledAxis& y = tiles.axes[1];
      y.inputs == 1 && y.outputs == 1 && y.taps == 1 && y.before == 0 && tiles.axes[0].axis < 0) {
    y = {0, conv.images, conv.images};
    tiles.image_axis = -1;
    tiles.images = 1;
  }
  auto& [z, y, x] = tiles.axes;
  x.looped = !can_unroll(x);
  // The unrolled taps are neighbours among the weights.
  y.looped = !can_unroll(y) || (x.turns() > 1 && y.taps > 1);
  z.looped = z.taps > 1;
  return tiles;
}

/// Whether every tile starts at the same phase, and has a footprint of a reasonable size.
bool can_tile(const TiledAxis& axis) {
  if (axis.spread > 1) return axis.looped ? axis.tile == 1 : axis.tile % axis.spread == 0;
  return axis.tile == 1 || axis.stride <= nn::max_unrolled_stride;
}

/// The inputs that a tile reads along the axis.
std::int64_t inputs_read(const TiledAxis& axis) {
  return std::min(axis.span(), axis.tile * axis.unrolled());
}

/// For all threads, counted as if there were enough to fill the GPU. Infinite if the tile is too
/// large.
double instructions_for(const nn::Depthwise& conv, const DepthwiseTiles& tiles, DType dtype,
                        const Gpu& gpu) {
  const auto& [z, y, x] = tiles.axes;
  const std::int64_t outputs = std::int64_t{y.tile} * x.tile * tiles.channels;
  using enum nn::Depthwise::Operand;
  const std::int64_t arrays = conv.operand == offsets ? 2 : 1;
  const std::int64_t factors =
      is_among(conv.operand, {weights, cotangent}) ? tiles.unrolled() * tiles.channels : 0;
  const std::int64_t products =
      outputs * tiles.unrolled() / (y.looped ? 1 : y.spread) / (x.looped ? 1 : x.spread);
  const std::int64_t inputs =
      inputs_read(y) * inputs_read(x) * ceil_div(tiles.channels, conv.multiplier);
  const std::int64_t loads =
      inputs_read(y) * (conv.channels_last
                            ? inputs_read(x)
                            : std::min(inputs_read(x), ceil_div(x.span(), tiles.input_run) + 1));
  const std::int64_t stores = outputs / tiles.pack_size;

  // Sums take the registers of the inputs that are done with, unless a loop needs both.
  const std::int64_t words = itemsize(compute_type(dtype)) / 4;
  const std::int64_t loaded = std::max(loads, inputs * itemsize(dtype) / 4);
  const std::int64_t sums = conv.for_weights() ? outputs * itemsize(dtype) / 4 : outputs * words;
  const bool overlaps = !conv.for_weights() && tiles.turns() * conv.summed == 1;
  const std::int64_t registers = factors * words + arrays * loaded + (overlaps ? sums / 2 : sums) +
                                 inputs / inputs_read(y) * words / 2;
  if (registers > max_tile_registers || products > max_unrolled_products || loads > max_tile_loads)
    return std::numeric_limits<double>::infinity();

  // An access takes an address and a test besides.
  constexpr std::int64_t access = 4, start = 60, turn = 20;
  const std::int64_t each_turn = turn + arrays * (products + inputs + access * loads) +
                                 (conv.for_weights() ? outputs + access * stores : 2 * factors);
  const std::int64_t each_thread =
      tiles.turns() * conv.summed * each_turn + (conv.for_weights() ? 0 : start + access * stores);
  const std::int64_t threads = tiles.count() * (conv.filters / conv.summed / tiles.channels);
  // With few taps, memory is the limit. Fewer registers then keep more warps' loads in flight.
  const double crowding = conv.taps() <= 16 ? 1 + static_cast<double>(registers) / 100 : 1;
  return crowding * static_cast<double>(each_thread) *
         static_cast<double>(std::max<std::int64_t>(threads, 512 * gpu.sm_count));
}

/// A chunk is a cache line or more, if the count of tiles along the channels allows that.
std::int64_t lanes_for(const nn::Depthwise& conv, const DepthwiseTiles& tiles, DType dtype) {
  if (!conv.channels_last) return 1;
  const std::int64_t all = conv.filters / conv.summed / tiles.channels;
  if (!conv.for_weights() && tiles.image_axis < 0) return all;  // rows then share next to nothing
  std::int64_t lanes = 1;
  for (std::int64_t next = 2; next <= DepthwiseTiles::threads / 2; ++next) {
    if (all % next == 0 && lanes * tiles.channels * itemsize(dtype) < 128) lanes = next;
  }
  return conv.for_weights() || lanes >= 4 ? lanes : all;
}

}  // namespace

std::int64_t TiledAxis::tiles() const { return ceil_div(outputs, tile); }

std::int64_t TiledAxis::span() const {
  return ((tile - 1) * stride + (unrolled() - 1) * dilation) / spread + 1;
}

bool wants_taps_first(const nn::Depthwise& conv) {
  return conv.operand == nn::Depthwise::Operand::weights && conv.channels_last &&
         (conv.taps() > max_scattered_taps || untiled(conv).turns() > 1);
}

DepthwiseTiles tile_depthwise(const nn::Depthwise& conv, DType dtype, VectorLimits limits,
                              const Gpu& gpu) {
  const DepthwiseTiles plain = untiled(conv);
  // One output at a time always fits.
  DepthwiseTiles best = plain;
  for (TiledAxis& axis : best.axes) axis.looped = true;
  double least = std::numeric_limits<double>::infinity();

  const auto consider = [&](int pack_size, int rows, int columns, bool loops_rows) {
    DepthwiseTiles tiles = plain;
    auto& [z, y, x] = tiles.axes;
    y.tile = rows;
    x.tile = columns;
    y.looped |= loops_rows && y.taps > 1;
    tiles.pack_size = pack_size;
    if (!can_tile(y) || !can_tile(x)) return;
    if (conv.channels_last) {
      tiles.channels = pack_size;
      tiles.input_run = static_cast<int>(ceil_div(pack_size, conv.multiplier));
      const bool shares_evenly =
          pack_size % conv.multiplier == 0 || conv.multiplier % pack_size == 0;
      const bool finds_weights = conv.operand != nn::Depthwise::Operand::weights ||
                                 tiles.turns() == 1 || wants_taps_first(conv);
      if (conv.filters % pack_size != 0 || limits.input % tiles.input_run != 0 || !shares_evenly ||
          (pack_size > 1 && (conv.summed > 1 || !finds_weights))) {
        return;
      }
    } else {
      // Neighbouring threads store neighbouring packs.
      if (x.outputs % pack_size != 0 || columns != std::lcm(pack_size, x.looped ? 1 : x.spread))
        return;
      const std::int64_t step = x.looped && x.spread > 1 ? 1 : columns * x.stride / x.spread;
      tiles.input_run = static_cast<int>(std::gcd(
          std::gcd(std::gcd(step, x.inputs), x.turns() > 1 ? x.dilation : 0), limits.input));
    }
    const double cost = instructions_for(conv, tiles, dtype, gpu);
    if (cost >= least) return;
    least = cost;
    best = tiles;
  };
  for (int pack_size = limits.output; pack_size >= 1; pack_size /= 2) {
    for (int rows = 1; rows <= 8; ++rows) {
      for (int columns = 1; columns <= 24; ++columns) {
        for (const bool loops_rows : {false, true}) consider(pack_size, rows, columns, loops_rows);
      }
    }
  }
  best.lanes = lanes_for(conv, best, dtype);
  best.chunks = conv.filters / conv.summed / best.channels / best.lanes;
  return best;
}

}  // namespace warpfuse
