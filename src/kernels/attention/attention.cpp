#include "kernels/attention/attention.hpp"

#include <algorithm>
#include <numbers>
#include <numeric>

#include "kernels/attention/describe.hpp"
#include "lower/code.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The loads that these rules need.
std::vector<ValueId> loads_for(const Body& rules, std::initializer_list<int> which) {
  std::vector<ValueId> results;
  for (const int rule : which) results.push_back(rules.results[rule - fused::first_rule]);
  std::vector<ValueId> needed = rules.needed_for(results, [](ValueId) { return false; });
  std::erase_if(needed, [&](ValueId id) { return !rules.values[id].is<value::Load>(); });
  return needed;
}

/// What the kernel keeps in shared memory.
struct Buffers {
  int query_bytes = 0;
  int tile_bytes = 0;    // of keys and values
  int narrow_bytes = 0;  // of the same as they land, if that is in FP8
  int room = 0;
  Staging staging;
  std::map<ValueId, int> pitches;  // of what is staged

  Buffers(const Node& node, const Body& rules, const Gpu& gpu)
      : room(gpu.shared_bytes_per_block - bookkeeping_bytes) {
    const auto& tiles = *node.as<kind::FusedAttention>();
    const auto row_bytes = [&](int which) {
      return static_cast<int>(2 * round_up(node.operands[which]->shape[3], panel_width));
    };
    query_bytes = tiles.tile_rows * row_bytes(fused::q);
    tile_bytes = tiles.tile_keys * (row_bytes(fused::k) + row_bytes(fused::v));
    for (const int which : {fused::k, fused::v}) {
      const Node& pages = *node.operands[which];
      if (itemsize(pages.dtype) > 1) continue;
      narrow_bytes += tiles.tile_keys * static_cast<int>(round_up(pages.shape[3], 2 * panel_width));
    }
    if (tiles.packed) return;  // rows then differ in their heads too
    for (const ValueId id :
         loads_for(rules, {fused::score, fused::partial_score, fused::visible})) {
      const Access& access = *rules.values[id].access();
      const bool by_query = access.index.strides[2] != 0;
      // A table of distances is too small to be worth it.
      if (access.index.strides[3] == 0 || !rules.values[id].operands.empty() ||
          access.misaligned() || (by_query && access.size < rules.points(0b1100))) {
        continue;
      }
      // The padding spreads a warp's eight rows over the banks.
      const int size = itemsize(access.dtype);
      const int pitch = tiles.tile_keys * size + std::max(8 * size, vector_bytes);
      const int bytes = by_query ? tiles.tile_rows * pitch : pitch;
      if (query_bytes + 2 * tile_bytes + staging.bytes + bytes > room) continue;
      staging.add(id, bytes);
      pitches[id] = by_query ? pitch : 0;
    }
  }

  /// Declares the depths of the rings, and returns the bytes of shared memory.
  int describe(Source& source) const {
    int left = room - query_bytes - 2 * (tile_bytes + narrow_bytes) - staging.bytes;
    const auto deepen = [&](const char* name, int depth, int most, int bytes) {
      for (; depth < most && left >= bytes; ++depth) left -= bytes;
      source.constant(name, depth);
    };
    deepen("staged_depth", 1, 2, staging.bytes);
    deepen("query_depth", 1, 2, query_bytes);
    if (narrow_bytes > 0) deepen("narrow_depth", 2, 4, narrow_bytes);
    deepen("depth", 2, narrow_bytes > 0 ? 2 : 4, tile_bytes);
    source.constant("staged_bytes", std::max(staging.bytes, vector_bytes));
    return room - left + bookkeeping_bytes;
  }
};

/// See staged.cuh.
void describe_windows(Source& source, const Buffers& buffers) {
  const auto in_full_tiles = loads_for(source.body, {fused::score});
  source.flag("stages", !buffers.pitches.empty());
  source.flag("stages_full_tiles", std::ranges::any_of(in_full_tiles, [&](ValueId id) {
                return buffers.pitches.contains(id);
              }));
  Code each(source);
  std::string pitches;
  for (const auto& [id, offset] : buffers.staging.slots) {
    const int pitch = buffers.pitches.at(id);
    pitches += fmt::format("offset == {} ? {} : ", offset, pitch);
    const std::string start = each.address(id);
    const std::string query_step = each.stride(id, 2);
    each.line(fmt::format("use(Window<{}, {}, {}>{{{}, {}, {}}});", source.element_type(id), offset,
                          pitch, start, query_step, each.stride(id, 3)));
  }
  source.function("void each_window(const At& at, auto use)", each);
  source.declare(
      fmt::format("  static WF_DEVICE int pitch(int offset) {{ return {}0; }}\n", pitches));
}

/// Returns the number of blocks.
std::int64_t describe_items(KernelArguments& arguments, const Node& node, const Gpu& gpu) {
  const auto& tiles = *node.as<kind::FusedAttention>();
  const Shape& space = node.operands[fused::score]->shape;
  const Shape& q = node.operands[fused::q]->shape;
  const std::int64_t key_heads = node.operands[fused::k]->shape[1];
  const std::int64_t parts = node.shape[0];
  const std::int64_t tile_tokens = tiles.tile_rows / tiles.group;
  const std::int64_t query_tiles =
      tiles.paged ? space[0] + 1 + q[2] / tile_tokens : ceil_div(q[2], tile_tokens);
  const std::int64_t units = q[0] * q[1] / tiles.group * parts;
  const std::int64_t unit_bytes =
      ceil_div(2 * space[3] * (q[3] + node.shape[4]) * key_heads * tiles.group, q[1] * parts);
  const std::int64_t sections =
      tiles.paged ? 1 : std::min(ceil_div(units * unit_bytes, section_bytes), units);
  const std::int64_t blocks = std::min<std::int64_t>(units * query_tiles, gpu.sm_count);

  arguments.band_order("order", units, ceil_div(units, sections), query_tiles);
  for (const auto& [name, value] :
       std::initializer_list<std::pair<const char*, std::int64_t>>{{"items", units * query_tiles},
                                                                   {"blocks", blocks},
                                                                   {"query_tiles", query_tiles},
                                                                   {"sequences", space[0]},
                                                                   {"heads", q[1]},
                                                                   {"key_heads", key_heads},
                                                                   {"tokens", q[2]},
                                                                   {"keys", space[3]},
                                                                   {"value_size", node.shape[4]}}) {
    arguments.number(name, int32, value);
  }
  for (const auto& [name, value] : std::initializer_list<std::pair<const char*, std::int64_t>>{
           {"parts", parts},
           {"group", tiles.group},
           {"head_groups", q[1] / tiles.group},
           {"heads_per_key", q[1] / key_heads},
           {"tile_tokens", tile_tokens},
           {"slots", node.operands[fused::k]->shape[2]}}) {
    arguments.divider(name, int32, value);
  }
  return blocks;
}

void describe_arrays(KernelArguments& arguments, const Node& node, const AttentionArrays& arrays) {
  const auto& tiles = *node.as<kind::FusedAttention>();
  const std::int64_t slots = node.operands[fused::k]->shape[2];
  const auto box_rows =
      static_cast<int>(tiles.paged ? std::gcd(slots, tiles.tile_keys) : tiles.tile_keys);
  const auto tiled = [&](std::string name, int which, int rows) {
    describe_input(arguments, std::move(name), arrays.inputs[which], rows);
  };
  tiled("q", fused::q, tiles.packed ? 1 : tiles.tile_rows);
  tiled("k", fused::k, box_rows);
  tiled("v", fused::v, box_rows);
  tiled("v_rows", fused::v, 1);
  arguments.number("box_rows", int32, box_rows);

  describe_result(arguments, "out", arrays.out, node.shape);
  const auto describe_rows = [&](const std::string& name, const std::optional<Buffer>& buffer,
                                 int arrays_of_rows) {
    const Shape shape{arrays_of_rows * node.shape[0], node.shape[1], node.shape[2], node.shape[3]};
    describe_result(arguments, name,
                    buffer.value_or(Buffer{{}, float32, 0, Layout::row_major(shape)}), shape);
  };
  describe_rows("lse", arrays.second, 1);
  describe_rows("softmax", arrays.softmax, 2);
  describe_counter(arguments, arrays);
}

}  // namespace

bool attention_can_write(const Node& node, const Buffer& buffer) {
  const auto strides = buffer.layout.strides_for(node.shape);
  if (!strides || buffer.layout.offset != 0) return false;
  if (node.shape.size() == 4) return buffer.alignment >= itemsize(node.dtype);
  return buffer.alignment == vector_bytes && strides->back() == 1 &&
         std::all_of(strides->begin(), strides->end() - 1,
                     [](std::int64_t stride) { return stride % 8 == 0; });
}

Step attention_step(const Node& node, const Body& rules, const AttentionArrays& arrays,
                    const Gpu& gpu) {
  const auto& tiles = *node.as<kind::FusedAttention>();
  const Node& q = *node.operands[fused::q];
  const Node& k = *node.operands[fused::k];
  const Node& v = *node.operands[fused::v];
  const Shape& space = node.operands[fused::score]->shape;

  const Buffers buffers(node, rules, gpu);
  Source source(rules, {.lanes = 2, .ragged = true, .index = index_type(rules)}, space,
                buffers.staging);
  source.resident_blocks = 1;
  source.declare(fmt::format("\n  using Element = {};\n", device_type(q.dtype)));
  // FP8 widens to float16 in the fewest instructions, but dropout's weights may pass its range.
  const bool widens = buffers.narrow_bytes > 0;
  const bool halves = widens && node.operands[fused::weight]->is<kind::Parameter>();
  for (const auto& [name, dtype] : {std::pair("Weight", halves ? float16 : q.dtype),
                                    {"StoredKey", k.dtype},
                                    {"StoredValue", v.dtype}}) {
    source.declare(fmt::format("  using {} = {};\n", name, device_type(dtype)));
  }
  source.flag("widens", widens);
  source.flag("keeps_lse", arrays.second.has_value());
  source.flag("keeps_softmax", arrays.softmax.has_value());
  source.flag("paged", tiles.paged);
  source.flag("packed", tiles.packed);
  source.flag("hides_keys",
              tiles.paged || !node.operands[fused::key_is_seen]->is<kind::Constant>());
  source.constant("tile_rows", tiles.tile_rows);
  source.constant("tile_keys", tiles.tile_keys);
  source.constant("head_steps", static_cast<int>(ceil_div(q.shape[3], 16)));
  source.constant("value_columns", static_cast<int>(round_up(v.shape[3], panel_width)));
  const int shared_bytes = buffers.describe(source);
  describe_windows(source, buffers);
  describe_arrays(source.arguments, node, arrays);
  const std::int64_t blocks = describe_items(source.arguments, node, gpu);
  source.arguments.number("scale", float32, tiles.scale * std::numbers::log2e);
  source.arguments.number("natural_scale", float32, tiles.scale);

  const std::string staged = ", const auto& staged";
  describe_rule(source, "score", fused::score, float32, staged + score_parameter, true);
  describe_rule(source, "partial_score", fused::partial_score, float32, staged + score_parameter,
                true);
  describe_rule(source, "weight", fused::weight, float32, score_parameter);
  describe_rule(source, "visible", fused::visible, bool_, staged, true);
  describe_rule(source, "key_is_seen", fused::key_is_seen, bool_);
  for (int rule = fused::tile_state;
       const char* name : {"tile_state", "page", "length", "query_end"}) {
    describe_rule(source, name, rule++, int32);
  }
  describe_rule(source, "value_scale", fused::value_scale, float32);

  const int threads = (widens ? 3 : 1) * 128 + 2 * tiles.tile_rows;
  KernelCall call =
      source.finish("attention", widens ? "run_widening_attention" : "run_attention", threads);
  call.launch = {blocks, threads, 1, shared_bytes};
  // Both count every score, whether the mask shows it or not.
  const std::int64_t key_rows = space[0] * k.shape[1] * space[3];
  return {.family = "attention",
          .bytes = 2 * q.size() + key_rows * (k.shape[3] + v.shape[3]) * itemsize(k.dtype) +
                   node.size() * itemsize(node.dtype) + rules.bytes(),
          .flops = 2 * q.size() / q.shape[3] * space[3] * (k.shape[3] + v.shape[3]),
          .attention = make_node(node.kind, node.dtype, node.shape, node.operands),
          .call = std::move(call)};
}

}  // namespace warpfuse
