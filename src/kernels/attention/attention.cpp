#include "kernels/attention/attention.hpp"

#include <algorithm>
#include <numbers>
#include <numeric>

#include "kernels/attention/describe.hpp"
#include "lower/code.hpp"

namespace warpfuse {
namespace {

/// The loads that these rules need.
std::vector<ValueId> loads_for(const Node& node, const Body& rules,
                               std::initializer_list<const char*> names) {
  std::vector<ValueId> results;
  for (const char* name : names) results.push_back(rule_of(node, rules, name));
  std::vector<ValueId> needed = rules.needed_for(results, [](ValueId) { return false; });
  std::erase_if(needed, [&](ValueId id) { return !rules.values[id].is<value::Load>(); });
  return needed;
}

/// See follower.cuh.
bool has_follower(const Node& node) { return node.shape[4] > max_head_size; }

/// Of one warpgroup's sums.
int value_columns(const Node& node) {
  const auto& tiles = *config_of<AttentionConfig>(node);
  // What follows a piece, a follower's half or a widened slice must start on a panel.
  const bool widens = tiles.warp_specialized && itemsize(operand_at(node, "k")->dtype) == 1;
  const int step = widens || has_follower(node) || tiles.pieces > 1 ? panel_width : 32;
  return static_cast<int>(round_up(has_follower(node) ? node.shape[4] / 2 : node.shape[4], step));
}

/// What the kernel keeps in shared memory.
struct Buffers {
  int query_bytes = 0;
  int tile_bytes = 0;    // of keys and values
  int narrow_bytes = 0;  // of the same as they land, if that is in FP8
  int handover_bytes = 0;
  int room = 0;
  bool holds_queries = false;  // in registers, so that their buffer is free for the next
  std::optional<MultistageBlock> multistage;
  Staging staging;
  std::map<ValueId, int> pitches;  // of what is staged

  Buffers(const Node& node, const Body& rules, const Gpu& gpu)
      : room(gpu.shared_bytes_per_block - bookkeeping_bytes) {
    const auto& tiles = *config_of<AttentionConfig>(node);
    if (has_follower(node)) handover_bytes = 128 * (tiles.tile_keys + 2 * vector_bytes);
    const int columns = (has_follower(node) ? 2 : tiles.pieces) * value_columns(node);
    const auto length = [&](const char* which) { return operand_at(node, which)->shape[3]; };
    query_bytes = tiles.tile_rows * row_bytes(length("q"));
    holds_queries = 16 * tiles.held_steps >= length("q");
    tile_bytes =
        tiles.tile_keys * (row_bytes(length("k")) + (tiles.latent ? 0 : row_bytes(columns)));
    if (itemsize(operand_at(node, "k")->dtype) == 1)
      narrow_bytes = tiles.tile_keys * (row_bytes(length("k"), 1) + row_bytes(length("v"), 1));
    // A latent tile is held for two steps, so a third must be on its way.
    int taken = query_bytes + (tiles.latent ? 3 : 2) * tile_bytes + handover_bytes;
    if (!tiles.warp_specialized) {
      multistage.emplace(tiles, *operand_at(node, "k"), *operand_at(node, "v"), gpu);
      taken = multistage->shared_bytes;
    }
    // Staging must leave an SM its second block.
    const auto fits = [&](int bytes) {
      return taken + bytes <= room && (!multistage || gpu.resident_blocks(taken + bytes) >=
                                                          std::min(multistage->resident, 2));
    };
    if (tiles.packed) return;  // rows then differ in their heads too
    for (const ValueId id : loads_for(node, rules, {"score", "partial_score", "visible"})) {
      const Access& access = *rules.values[id].access();
      const bool by_query = access.index.strides[2] != 0;
      // It may be chosen by the batch entry or the head, as a window's mask is in Swin.
      const bool is_tile = access.guard == no_value &&
                           std::ranges::none_of(rules.values[id].operands, [&](ValueId index) {
                             return (rules.values[index].axes & 0b1100) != 0;
                           });
      // A table of distances is too small to be worth it.
      if (access.index.strides[3] == 0 || !is_tile || access.misaligned() ||
          (by_query && access.size < rules.points(0b1100))) {
        continue;
      }
      // The padding spreads a warp's eight rows over the banks.
      const int size = itemsize(access.dtype);
      const int pitch = tiles.tile_keys * size + std::max(8 * size, vector_bytes);
      const int bytes = by_query ? tiles.tile_rows * pitch : pitch;
      if (!fits(staging.bytes + bytes)) continue;
      staging.add(id, bytes);
      pitches[id] = by_query ? pitch : 0;
    }
  }

  /// Declares the depths of the rings, and returns the bytes of shared memory.
  int describe(Source& source) const {
    source.constant("staged_bytes", std::max(staging.bytes, vector_bytes));
    if (multistage) {
      source.constant("depth", multistage->depth);
      source.constant("threads", multistage->threads);
      return multistage->shared_bytes + staging.bytes;
    }
    int left =
        room - query_bytes - 2 * (tile_bytes + narrow_bytes) - staging.bytes - handover_bytes;
    const auto deepen = [&](const char* name, int depth, int most, int bytes) {
      for (; depth < most && left >= bytes; ++depth) left -= bytes;
      source.constant(name, depth);
    };
    // Where the queries are larger than a tile, more tiles are the better use of the room.
    const bool tiles_first = query_bytes > tile_bytes;
    deepen("staged_depth", 1, tiles_first ? 1 : 2, staging.bytes);
    deepen("query_depth", 1, tiles_first || holds_queries ? 1 : 2, query_bytes);
    if (narrow_bytes > 0) deepen("narrow_depth", 2, 4, narrow_bytes);
    deepen("depth", 2, narrow_bytes > 0 ? 2 : 4, tile_bytes);
    return room - left + bookkeeping_bytes;
  }
};

/// See staged.cuh.
void describe_staged(Source& source, const Node& node, const Buffers& buffers) {
  const auto in_full_tiles = loads_for(node, source.body, {"score"});
  source.flag("stages", !buffers.pitches.empty());
  source.flag("stages_full_tiles", std::ranges::any_of(in_full_tiles, [&](ValueId id) {
                return buffers.pitches.contains(id);
              }));
  source.flag("reads_by_key", std::ranges::any_of(in_full_tiles, [&](ValueId id) {
                const Value& load = source.body.values[id];
                return load.index()->strides[3] != 0 || !load.operands.empty();
              }));
  Code each(source);
  std::string pitches;
  for (const auto& [id, offset] : buffers.staging.slots) {
    const int pitch = buffers.pitches.at(id);
    pitches += fmt::format("offset == {} ? {} : ", offset, pitch);
    each.load_for(source.body.values[id].operands);
    const std::string start = each.address(id);
    const std::string query_step = each.stride(id, 2);
    each.line(fmt::format("use(StagedArray<{}, {}, {}>{{{}, {}, {}}});", source.element_type(id),
                          offset, pitch, start, query_step, each.stride(id, 3)));
  }
  source.function("void each_staged(const At& at, auto use)", each);
  source.declare(
      fmt::format("  static WF_DEVICE int pitch(int offset) {{ return {}0; }}\n", pitches));
}

/// Returns the number of blocks.
std::int64_t describe_items(KernelArguments& arguments, const Node& node, const Gpu& gpu) {
  const auto& tiles = *config_of<AttentionConfig>(node);
  const Shape& space = score_space(node);
  const std::int64_t tokens = node.shape[2], heads = node.shape[3];
  const std::int64_t key_heads = operand_at(node, "k")->shape[1];
  const std::int64_t parts = node.shape[0];
  const std::int64_t tile_tokens = tiles.tile_rows / tiles.group;
  const std::int64_t query_tiles =
      tiles.paged ? space[0] + 1 + tokens / tile_tokens : ceil_div(tokens, tile_tokens);
  const std::int64_t units = node.shape[1] * heads / tiles.group * parts;
  const std::int64_t unit_bytes = ceil_div(
      2 * space[3] * (operand_at(node, "q")->shape[3] + node.shape[4]) * key_heads * tiles.group,
      heads * parts);
  const std::int64_t sections =
      tiles.paged ? 1 : std::min(ceil_div(units * unit_bytes, section_bytes), units);
  const std::int64_t blocks = blocks_for(units * query_tiles, node, gpu);

  arguments.band_order("order", units, ceil_div(units, sections), query_tiles);
  for (const auto& [name, value] :
       std::initializer_list<std::pair<const char*, std::int64_t>>{{"items", units * query_tiles},
                                                                   {"blocks", blocks},
                                                                   {"query_tiles", query_tiles},
                                                                   {"sequences", space[0]},
                                                                   {"heads", heads},
                                                                   {"key_heads", key_heads},
                                                                   {"tokens", tokens},
                                                                   {"keys", space[3]},
                                                                   {"value_size", node.shape[4]}}) {
    arguments.number(name, int32, value);
  }
  for (const auto& [name, value] : std::initializer_list<std::pair<const char*, std::int64_t>>{
           {"parts", parts},
           {"group", tiles.group},
           {"head_groups", heads / tiles.group},
           {"heads_per_key", heads / key_heads},
           {"tile_tokens", tile_tokens},
           {"slots", operand_at(node, "k")->shape[2]}}) {
    arguments.divider(name, int32, value);
  }
  return blocks;
}

void describe_arrays(KernelArguments& arguments, const Task& task) {
  const Node& node = *task.group.kernels[0];
  const auto& tiles = *config_of<AttentionConfig>(node);
  const std::int64_t slots = operand_at(node, "k")->shape[2];
  const auto box_rows =
      static_cast<int>(tiles.paged ? std::gcd(slots, tiles.tile_keys) : tiles.tile_keys);
  const auto tiled = std::bind_front(describe_input, std::ref(arguments), std::cref(task));
  tiled("q", "q", tiles.packed ? tiles.group : tiles.tile_rows);
  tiled("k", "k", box_rows);
  const char* v = tiles.latent ? "k" : "v";
  tiled("v", v, box_rows);
  if (tiles.warp_specialized) tiled("v_rows", v, 1), tiled("v_eights", v, 8);
  arguments.number("box_rows", int32, box_rows);

  describe_result(arguments, "out", task.around.buffer(&node), node.shape);
  const auto describe_rows = [&](const std::string& name, const std::optional<Buffer>& buffer,
                                 int arrays_of_rows) {
    const Shape shape{arrays_of_rows * node.shape[0], node.shape[1], node.shape[2], node.shape[3]};
    describe_result(arguments, name,
                    buffer.value_or(Buffer{{}, float32, 0, Layout::row_major(shape)}), shape);
  };
  describe_rows("lse", task.result(1), 1);
  describe_rows("softmax", task.result(3), 2);
  describe_counter(arguments, task);
}

Step attention_step(const Task& task, const Body& rules) {
  const Node& node = *task.group.kernels[0];
  const Gpu& gpu = task.gpu;
  const auto& tiles = *config_of<AttentionConfig>(node);
  const Node& q = *operand_at(node, "q");
  const Node& k = *operand_at(node, "k");
  const Node& v = tiles.latent ? k : *operand_at(node, "v");
  const Shape& space = score_space(node);

  const Buffers buffers(node, rules, gpu);
  Source source(rules, {.pack_size = 2, .ragged = true, .index = index_type(rules)}, space,
                buffers.staging);
  const bool specialized = tiles.warp_specialized;
  source.resident_blocks = specialized ? 1 : buffers.multistage->resident;
  source.flag("warp_specialized", specialized);
  source.constant("slabs", tiles.slabs);
  source.declare(fmt::format("\n  using Element = {};\n", device_type(q.dtype)));
  // FP8 widens to float16 in the fewest instructions, but a factor may pass its range.
  const bool widens = buffers.narrow_bytes > 0;
  const bool halves = widens && operand_at(node, "weight")->is<kind::Parameter>();
  for (const auto& [name, dtype] : {std::pair("Weight", halves ? float16 : q.dtype),
                                    {"StoredKey", k.dtype},
                                    {"StoredValue", v.dtype}}) {
    source.declare(fmt::format("  using {} = {};\n", name, device_type(dtype)));
  }
  source.flag("widens", widens);
  source.flag("keeps_lse", task.result(1).has_value());
  source.flag("keeps_softmax", task.result(3).has_value());
  source.flag("paged", tiles.paged);
  source.flag("packed", tiles.packed);
  source.flag("latent", tiles.latent);
  source.flag("has_follower", has_follower(node));
  source.constant("pieces", tiles.pieces);
  source.constant("held_steps", tiles.held_steps);
  source.flag("hides_keys", tiles.paged || !operand_at(node, "key_is_seen")->is<kind::Constant>());
  source.constant("tile_rows", tiles.tile_rows);
  source.constant("tile_keys", tiles.tile_keys);
  source.constant("head_steps", static_cast<int>(ceil_div(q.shape[3], 16 * tiles.pieces)));
  source.constant("value_columns", value_columns(node));
  const int shared_bytes = buffers.describe(source);
  source.constant("shared_bytes", shared_bytes);
  describe_staged(source, node, buffers);
  describe_arrays(source.arguments, task);
  const std::int64_t blocks = describe_items(source.arguments, node, gpu);
  source.arguments.number("scale", float32, tiles.scale * std::numbers::log2e);
  source.arguments.number("natural_scale", float32, tiles.scale);

  const std::string staged = ", const auto& staged";
  describe_rule(source, node, "score", float32, staged + score_parameter, true);
  describe_rule(source, node, "partial_score", float32, staged + score_parameter, true);
  describe_weighting(source, node);
  describe_rule(source, node, "visible", bool_, staged, true);
  describe_rule(source, node, "key_is_seen", bool_);
  for (const char* name : {"tile_state", "page", "length", "query_end"})
    describe_rule(source, node, name, int32);
  describe_rule(source, node, "value_scale", float32);

  const int helpers = widens ? 384 : has_follower(node) ? 256 : 128;  // with the producers
  const int threads = specialized ? helpers + 2 * tiles.tile_rows : buffers.multistage->threads;
  const std::string skeleton = specialized ? "attention" : "multistage_attention";
  KernelCall call = source.finish(
      skeleton, specialized && widens ? "run_widening_attention" : "run_" + skeleton, threads);
  call.launch = {blocks, threads, 1, shared_bytes};
  // Every score counts, whether the mask shows it or not. Three pieces take six products.
  const std::int64_t widths =
      (k.shape[3] + (tiles.latent ? node.shape[4] : v.shape[3])) * (tiles.pieces + 1) / 2;
  return {
      .family = "attention",
      .bytes = 2 * q.size() + key_bytes(node) + node.size() * itemsize(node.dtype) + rules.bytes(),
      .flops = 2 * q.size() / q.shape[3] * space[3] * widths,
      .kernel = make_node(node.kind, node.dtype, node.shape, node.operands),
      .call = std::move(call)};
}

std::vector<Choice> attention_choices(const Task& task) {
  const auto& kernels = task.group.kernels;
  const auto* config = kernels.empty() ? nullptr : config_of<AttentionConfig>(*kernels[0]);
  if (config == nullptr) return {};
  std::vector<Body::Axis> axes;
  for (const std::int64_t length : score_space(*kernels[0])) axes.push_back({length});
  Body rules = *lower(task.group, task.around, axes);
  arrange_rules(rules);
  Step step =
      (config->pass == Pass::forward ? attention_step : attention_gradient_step)(task, rules);
  note_accesses(rules, step);
  return {{memory_clocks(step.bytes), [step] { return std::vector{step}; }}};
}

}  // namespace

extern const Family attention_family{.expand = fuse_attention, .choices = attention_choices};

}  // namespace warpfuse
