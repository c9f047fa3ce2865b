#include "kernels/stencil/tiling.hpp"

#include <algorithm>
#include <ranges>
#include <set>

#include "support.hpp"

namespace warpfuse {
namespace {

constexpr int max_patch_reach = 4;  // along z, both ways together
constexpr int max_patch_bytes = 400;
constexpr int max_patch_work = 2048;
/// What a thread of a march needs besides its planes, and the most that it can have.
constexpr int base_registers = 56;
constexpr int max_registers = 168;
/// For each point of a pass. With more, arithmetic is the limit, and stale points only add to it.
constexpr int max_fused_work = 160;

int least_alignment(const Body& body) {
  return std::ranges::min(body.windows, {}, &Window::alignment).alignment;
}

/// Chooses the three axes, and measures the taps. None if they reach along a fourth.
std::optional<StencilTiling> measure_taps(const Body& body, bool mirrors) {
  StencilTiling tiling{.mirrors = mirrors};
  auto &z = tiling.z, &y = tiling.y, &x = tiling.x;
  x.axis = body.rank() - 1;
  if (body.rank() > 2 && body.axes[x.axis - 1].length >= 8) y.axis = x.axis - 1;
  z.axis = (y.axis >= 0 ? y.axis : x.axis) - 1;

  std::vector<int> shared;
  for (const ValueId id : body.all<value::Tap>()) {
    const value::Tap& tap = *body.values[id].as<value::Tap>();
    for (int axis = 0; axis < z.axis; ++axis) {
      if (tap.offsets[axis] != 0 || body.windows[tap.window].lengths[axis] < body.axes[axis].length)
        return {};
    }
    for (const int sign : {1, mirrors ? -1 : 1}) {
      for (auto* along : {&z, &y, &x}) {
        along->before = std::max(along->before, -sign * along->offset_of(tap));
        along->after = std::max(along->after, sign * along->offset_of(tap));
      }
      if (y.offset_of(tap) != 0 || x.offset_of(tap) != 0) shared.push_back(sign * z.offset_of(tap));
    }
  }
  for (auto* along : {&z, &y, &x}) {
    if (along->axis >= 0) along->length = body.axes[along->axis].length;
  }
  tiling.first_shared = shared.empty() ? z.after : std::ranges::min(shared);
  tiling.last_shared = shared.empty() ? z.after - 1 : std::ranges::max(shared);

  const int pack_size =
      std::min<int>(vector_size(body), vector_bytes / itemsize(body.windows[0].dtype));
  tiling.packing = {
      .pack_size = pack_size, .ragged = x.length % pack_size != 0, .index = index_type(body)};
  tiling.aligned = least_alignment(body) == vector_bytes;
  return tiling;
}

/// A long pack in a ragged row moves element by element, and each of a warp's stores then touches
/// many sectors. Packs of four touch fewer, and may be whole. Still shorter ones take too many
/// instructions for their addresses.
bool shorten_packs(StencilTiling& tiling, const Body& body) {
  Packing& packing = tiling.packing;
  if (!packing.ragged || packing.pack_size < 8 || tiling.y.axis < 0) return false;
  packing.pack_size = 4;
  packing.ragged = tiling.x.length % packing.pack_size != 0;
  tiling.aligned = least_alignment(body) >= packing.pack_size * itemsize(body.windows[0].dtype);
  return true;
}

/// The kernel counts along each axis, and within a plane, in 32 bits.
bool fits_32_bits(const Body& body, const StencilTiling& tiling) {
  constexpr std::int64_t limit = 1 << 30;
  const int y = tiling.y.axis;
  for (const Window& window : body.windows) {
    if (std::ranges::max(window.lengths) >= limit) return false;
    if (y >= 0 && window.lengths[y] * window.strides[y] >= limit) return false;
  }
  return std::ranges::max(body.axes, {}, &Body::Axis::length).length < limit;
}

/// How many different values the taps of one thread's patch read.
std::int64_t tapped_values(const StencilTiling& tiling, const Body& body) {
  std::set<std::array<int, 4>> places;
  const int pack_size = tiling.packing.pack_size;
  for (const ValueId id : body.all<value::Tap>()) {
    const value::Tap& tap = *body.values[id].as<value::Tap>();
    for (int i = 0; i < tiling.segment * tiling.rows * pack_size; ++i) {
      places.insert({tap.window, tiling.z.offset_of(tap) + i / pack_size / tiling.rows,
                     tiling.y.offset_of(tap) + i / pack_size % tiling.rows,
                     tiling.x.offset_of(tap) + i % pack_size});
    }
  }
  return std::ssize(places);
}

/// Chooses the largest patch whose neighbourhood fits in registers, if reaches are short.
std::optional<StencilTiling> as_patches(StencilTiling tiling, const Body& body) {
  const auto &z = tiling.z, &y = tiling.y, &x = tiling.x;
  if (z.before + z.after > max_patch_reach) return {};
  // Rows share their halos, and planes that no tap connects share nothing.
  const bool is_flat = z.before + z.after == 0;
  const bool is_shortened = is_flat && shorten_packs(tiling, body);
  tiling.across = x.length <= 16 * tiling.packing.pack_size                  ? 16
                  : y.axis >= 0 || x.length <= 64 * tiling.packing.pack_size ? 32
                                                                             : 128;
  tiling.down = y.axis >= 0 ? 128 / tiling.across : 1;
  // Along an image's short rows, most of 16 threads would have no pack.
  const bool is_small = y.axis >= 0 && x.length <= 8 * tiling.packing.pack_size;
  if (is_small) tiling.across = x.length <= 4 * tiling.packing.pack_size ? 4 : 8;
  const int most_rows = is_shortened ? 8 : is_small && is_flat ? 4 : 2;
  for (const auto& [planes, rows] : {std::pair(1, 8), {1, 4}, {4, 2}, {4, 1}, {2, 1}, {1, 1}}) {
    if (rows > most_rows) continue;
    if (is_small) tiling.down = y.length <= 8 * rows ? 8 : 16;
    if (is_shortened) {
      const std::int64_t needed = round_up(ceil_div(y.length, rows), 32 / tiling.across);
      tiling.down = static_cast<int>(std::min<std::int64_t>(128 / tiling.across, needed));
    }
    tiling.segment = z.axis >= 0 ? planes : 1;
    tiling.rows = y.axis >= 0 ? rows : 1;
    const auto points = static_cast<int>(tiling.segment) * tiling.rows * tiling.packing.pack_size;
    const auto values = tapped_values(tiling, body) + points * std::ssize(body.all<value::Load>());
    const auto bytes = values * itemsize(compute_type(body.windows[0].dtype));
    if (bytes <= max_patch_bytes && points * work_per_point(body) <= max_patch_work) return tiling;
  }
  return {};
}

/// Sets the block's shape, and returns how many blocks an SM holds, if any.
int shape_march(StencilTiling& tiling, const Body& body, const Gpu& gpu) {
  const auto &z = tiling.z, &y = tiling.y, &x = tiling.x;
  const int pack_size = tiling.packing.pack_size, levels = tiling.levels;
  const auto windows = static_cast<int>(body.windows.size());
  const int pack_bytes = pack_size * itemsize(body.windows[0].dtype);
  const int words_per_row =
      levels * windows * (z.before + 1 + z.after) * std::max(pack_bytes / 4, 1);
  tiling.marches = true;
  tiling.down = tiling.rows = 1;
  const int stale = tiling.stale_packs(x.before) + tiling.stale_packs(x.after);
  if (y.axis >= 0) {
    // Stale points are a smaller share of a larger tile.
    tiling.across = stale + (x.length <= 16 * pack_size ? 16 : 32);
    tiling.down = levels > 1 ? 11 : 8;
    const int most_rows =
        std::min(levels > 1 ? 3 : 2, 32 / pack_size);  // a Mask holds all its points
    tiling.rows = std::clamp((max_registers - base_registers) / words_per_row, 1, most_rows);
    tiling.ahead = 2;
  } else {
    tiling.across = x.length <= 64 * pack_size ? 32 : z.axis >= 0 ? 128 : 256;
    tiling.ahead = z.axis >= 0 ? 6 : 1;
  }
  // A whole turn of the registers that hold the planes saves moving them.
  tiling.unroll = levels > 1 && z.before + z.after <= 2 ? z.before + 1 + z.after : 1;
  const int threads = tiling.across * tiling.down;
  const int registers = base_registers + words_per_row * tiling.rows;
  const bool mostly_stale = 2 * tiling.tile_packs() * tiling.tile_rows() < threads * tiling.rows;
  if (registers > max_registers || tiling.tile_rows() <= 0 || mostly_stale) return 0;

  const int kept = z.after - tiling.first_shared + 1;
  const int planes = (kept + tiling.ahead) * windows + (levels - 1) * kept;
  const std::int64_t packs =
      (tiling.across + ceil_div(x.before, pack_size) + ceil_div(x.after, pack_size)) *
      (tiling.down * tiling.rows + y.before + y.after);
  tiling.shared_bytes = static_cast<int>(planes * packs * pack_bytes);
  return std::min({(gpu.shared_bytes_per_block + 1024) / (tiling.shared_bytes + 1024),
                   std::max(65536 / (threads * registers), 1), gpu.threads_per_sm / threads, 16});
}

/// Each segment pays for the planes that lead into it, and the last wave for its empty places.
void cut_segments(StencilTiling& tiling, const Body& body, std::int64_t places) {
  const std::int64_t length = tiling.segment = tiling.z.length;
  const std::int64_t columns = element_count(tiling.blocks(body));
  const int lead = tiling.levels * (tiling.z.before + tiling.z.after) + tiling.ahead;
  const auto cost = [&](std::int64_t count) {
    return ceil_div(columns * count, places) * (ceil_div(length, count) + lead);
  };
  const auto counts = std::views::iota(std::int64_t{1}, std::min(length, 2 * places) + 1);
  tiling.segment = ceil_div(length, std::ranges::min(counts, {}, cost));
}

}  // namespace

int StencilTiling::stale_packs(int reach) const {
  return static_cast<int>(ceil_div((levels - 1) * reach, packing.pack_size));
}

Shape StencilTiling::blocks(const Body& body) const {
  Shape counts;
  for (const Body::Axis& axis : body.axes) counts.push_back(axis.length);
  if (z.axis >= 0) counts[z.axis] = ceil_div(z.length, segment);
  if (y.axis >= 0) counts[y.axis] = ceil_div(y.length, tile_rows());
  counts[x.axis] = ceil_div(x.length, tile_packs() * packing.pack_size);
  return counts;
}

std::optional<StencilTiling> tile_stencil(const Body& body, int most_levels, const Gpu& gpu) {
  const auto is_mirror = [](Edge edge) { return edge == Edge::reflect || edge == Edge::symmetric; };
  for (int levels = most_levels; levels > 0; --levels) {
    auto tiling =
        measure_taps(body, levels > 1 && std::ranges::any_of(body.windows[0].edges, is_mirror));
    if (!tiling || !fits_32_bits(body, *tiling)) return {};
    const bool is_narrow = tiling->x.length < 32;
    if (is_narrow && std::min(tiling->x.length, tiling->y.length) < 16) return {};
    // An edge repeats the array only once.
    const auto is_deep = [&](const StencilTiling::Direction& along) {
      return levels * std::max(along.before, along.after) >= along.length;
    };
    const int worthwhile = tiling->y.axis >= 0 ? 3 : 8;
    const bool is_long = levels > worthwhile || levels * work_per_point(body) > max_fused_work;
    if (levels > 1 && (is_long || is_deep(tiling->z) || is_deep(tiling->y) || is_deep(tiling->x)))
      continue;
    if (auto patches = levels == 1 ? as_patches(*tiling, body) : std::nullopt) return patches;
    if (is_narrow) continue;
    tiling->levels = levels;
    tiling->resident = shape_march(*tiling, body, gpu);
    if (tiling->resident > 0) {
      cut_segments(*tiling, body, std::int64_t{tiling->resident} * gpu.sm_count);
      return tiling;
    }
  }
  return {};
}

}  // namespace warpfuse
