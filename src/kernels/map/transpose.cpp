#include <algorithm>
#include <cstdlib>

#include "kernels/map/map.hpp"
#include "lower/code.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

constexpr int max_width = 64;
/// With fewer points than this in its two axes, a tile would leave most of a block idle.
constexpr int min_area = 1024;
/// For one pack of each staged array. Any further arrays are read where they lie.
constexpr int max_staged_bytes = 128;

/// The plain accesses that are contiguous along `across`, and scattered along the inner axis.
std::vector<ValueId> transposed(const Body& body, int across) {
  return body.select([&](ValueId id) {
    if (!body.streams(id) || !body.moves_packs(id)) return false;
    const Access& access = *body.values[id].access();
    return access.guard == no_value && access.index.terms.empty() && !access.misaligned() &&
           access.index.strides[across] == 1 && std::abs(access.index.strides[body.inner]) > 1;
  });
}

}  // namespace

std::optional<KernelCall> transposing_kernel(Body body) {
  int across = body.rank() - 1;
  while (across >= 0 && transposed(body, across).empty()) --across;
  if (across < 0) return std::nullopt;
  const auto length = [&](int axis) { return body.axes[axis].length; };
  if (length(across) * length(body.inner) < min_area) return std::nullopt;
  // Packs lie along the inner axis, so a short axis (three channels, say) should be the other one,
  // and so should one whose rows start mid-vector.
  const auto is_short = [&](int axis, int other) {
    return length(axis) < std::min<std::int64_t>(max_width, length(other));
  };
  const auto is_ragged = [&](int axis) { return length(axis) % vector_size(body) != 0; };
  if (is_short(body.inner, across) ||
      (is_ragged(body.inner) && !is_ragged(across) && !is_short(across, body.inner))) {
    std::swap(body.inner, across);
  }

  const Packing packing{.pack_size = vector_size(body), .ragged = true, .index = index_type(body)};
  Staging staging;
  bool rows_adjoin = length(across) <= max_width;
  bool aligned = true;
  for (const ValueId id : transposed(body, across)) {
    if (staging.bytes >= max_staged_bytes) break;
    const Access& access = *body.values[id].access();
    staging.add(id, packing.bytes(access));
    rows_adjoin = rows_adjoin && access.index.strides[body.inner] == length(across);
    aligned = aligned && access.index.strides[body.inner] % packing.pack_size == 0;
  }
  if (staging.slots.empty()) return std::nullopt;

  const std::int64_t width =
      rows_adjoin ? length(across)
                  : std::min<std::int64_t>(round_up(length(across), packing.pack_size), max_width);
  Shape steps = packing.steps(body);
  // Small tiles keep neighbouring blocks close in memory, but separate rows should be long.
  const int tile_bytes = rows_adjoin ? 4096 : 16384;
  const int threads = rows_adjoin ? 64 : 128;
  // Eight packs in a row fill a cache line.
  const std::int64_t tile_length = std::min(
      std::max<std::int64_t>(tile_bytes / staging.bytes / width / 8, 1) * 8, steps[body.inner]);
  // Wider elements, or packs that are unaligned anyway, gain less than the shifts cost.
  const bool shifts = !aligned && !rows_adjoin && packing.pack_size >= 8 && !is_ragged(body.inner);
  const std::int64_t row_length = width + (shifts ? packing.pack_size : 0);
  const std::int64_t tile_packs = round_up(tile_length * (row_length | 1), vector_bytes);
  steps[body.inner] = ceil_div(steps[body.inner], tile_length);
  steps[across] = ceil_div(steps[across], width);

  Source source(body, packing, steps, staging);
  KernelArguments& arguments = source.arguments;
  arguments.number("across_length", packing.index, length(across));
  arguments.divider("tile_length", int32, tile_length);
  arguments.divider("tile_width", int32, width);
  arguments.divider("copy_width", int32,
                    rows_adjoin ? tile_length * width : row_length / packing.pack_size);
  arguments.number("tile_packs", int32, tile_packs);
  arguments.number("rows_adjoin", bool_, std::int64_t{rows_adjoin});

  Code fetch(source);
  Code flush(source);
  for (const auto& [id, slot] : staging.slots) {
    const bool loads = body.values[id].is<value::Load>();
    Code& code = loads ? fetch : flush;
    const std::string corner = code.address(id);
    code.line(fmt::format("staged.{}({}, {}, {});", loads ? "fetch" : "flush", slot, corner,
                          code.stride(id, body.inner)));
  }
  source.flag("shifts", shifts);
  source.flag("stages_stores", !flush.text().empty());
  source.function("void fetch(const At& at, const auto& staged)", fetch);
  source.print_pass(0, ", const auto& staged", ", const auto& staged");
  source.function("void flush(const At& at, const auto& staged)", flush);

  const int unroll = choose_unroll(body, packing, 64);
  KernelCall call = source.finish(
      "transpose", fmt::format("run_transpose<{}, {}, {}>", threads, unroll, across), threads);
  call.launch = {.blocks = element_count(steps),
                 .threads = threads,
                 .shared_bytes = static_cast<int>(tile_packs * staging.bytes)};
  return call;
}

}  // namespace warpfuse
