// Chooses attention's tiles, and restates it as the kernel takes it.
#include <algorithm>

#include "gradient/attention_definition.hpp"
#include "gradient/chain_fusion.hpp"
#include "graph/views.hpp"
#include "kernels/attention/attention.hpp"
#include "kernels/attention/operands.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Such a rule needs more registers than three warpgroups leave.
bool looks_up_keys(const NodePtr& rule) {
  return rule && std::ranges::any_of(topological_order({rule}), [](const NodePtr& node) {
           return node->is<kind::Gather>() && depends_on(node, parameter::key);
         });
}

void choose_specialized_tiles(AttentionConfig& tiles, const Sizes& sizes,
                              const AttentionRules& rules, std::int64_t typical, bool widens) {
  // Registers hold a warpgroup's sums, scores and weights. Small heads spend longer on the softmax
  // than on their products, so a third warpgroup keeps the tensor cores busy.
  const bool three = sizes.widest <= 64 && !tiles.packed && typical >= 1024 && !rules.score &&
                     !rules.weight && !looks_up_keys(rules.mask);
  // The warpgroups that widen FP8 leave registers for only one more.
  tiles.tile_rows = widens || typical * tiles.group <= 64 ? 64 : three ? 192 : 128;
  tiles.tile_keys = sizes.widest <= 128 ? 128 : rules.paged || rules.weight ? 64 : 80;
  // With no user code to hold registers, long rows gain from the widest tile that fits.
  const bool plain = !rules.mask && !rules.score && !rules.weight && !tiles.packed;
  if (plain && sizes.widest > 64 && sizes.widest <= 128 && sizes.space[3] >= 4096)
    tiles.tile_keys = 176;
}

/// Two slabs read half as much from shared memory for each score, if registers hold their sums.
/// An SM should have eight warps, so that each scheduler has a second while one waits.
void choose_multistage_tiles(AttentionConfig& tiles, const Sizes& sizes,
                             const AttentionRules& rules, std::int64_t typical, const Expr& k,
                             const Expr& v, const Gpu& gpu) {
  const std::int64_t rows = typical * tiles.group;
  tiles.tile_rows = rows <= 16 && tiles.packed ? 16 : rows <= 64 ? 64 : 128;
  tiles.slabs = sizes.widest <= 128 && !tiles.packed ? 2 : 1;
  const auto threads = [&] {
    const MultistageBlock block(tiles, *k.node(), *v.node(), gpu);
    return block.resident * block.threads;
  };
  // The sums and scores of two slabs may take 192 registers, unless the user's code needs many.
  const bool is_heavy = rules.weight || looks_up_keys(rules.score) ||
                        (rules.score && topological_order({rules.score}).size() > 32);
  const int for_one_slab = itemsize(k.dtype()) == 1 && sizes.widest <= 128 ? 128 : 64;
  tiles.tile_keys =
      tiles.slabs == 1 ? for_one_slab : (sizes.widest <= 64 ? 128 : 64) / (is_heavy ? 2 : 1);
  while (threads() < 256 && tiles.tile_keys > 32) tiles.tile_keys /= 2;
  if (threads() == 0) tiles.tile_rows = 64;
}

AttentionConfig choose_tiles(const Sizes& sizes, const AttentionRules& rules, const Expr& k,
                             const Expr& v, const Gpu& gpu) {
  AttentionConfig tiles = config_for(Pass::forward, rules);
  const std::int64_t sharing = sizes.space[1] / sizes.key_heads;
  const std::int64_t typical = rules.paged ? ceil_div(sizes.tokens, sizes.space[0]) : sizes.tokens;
  // Few queries leave room in a tile for those of other heads, which then read the keys once.
  tiles.packed = rules.paged || typical <= 64;
  if (tiles.packed && !depends_on(rules.mask, parameter::head)) {
    tiles.group = static_cast<int>(std::min<std::int64_t>(sharing, 64));
    while (sharing % tiles.group != 0) --tiles.group;
  }
  if (gpu.warp_specializes()) {
    choose_specialized_tiles(tiles, sizes, rules, typical, itemsize(k.dtype()) == 1);
  } else {
    choose_multistage_tiles(tiles, sizes, rules, typical, k, v, gpu);
  }
  return tiles;
}

/// Too few items for the GPU's `places` each take a part of the keys, of a few tiles at least.
/// Where a block that is alone cannot draw its SM's share of memory, the last wave must be nearly
/// full too.
std::int64_t count_splits(std::int64_t items, std::int64_t most, int places, bool fills_waves) {
  std::int64_t splits = std::max<std::int64_t>(std::min(places / items, most), 1);
  const auto is_full = [&] { return 10 * items * splits >= 9 * round_up(items * splits, places); };
  while (fills_waves && splits < most / 2 && !is_full()) ++splits;
  return splits;
}

/// Split-KV: each array holds the results for each split of the keys, along its first axis.
AttentionResults combine_splits(const AttentionResults& splits, const AttentionRules& rules,
                                DType dtype) {
  if (!rules.normalizes()) {
    const Expr nothing = zeros_like(splits.statistics.peak[0]);
    return {converted(sum(splits.values, 0), dtype), {nothing, nothing}};
  }
  const auto shares = [&](const SoftmaxStatistics& part) {
    const SoftmaxStatistics top{max(part.peak, 0, true), 0};
    return std::pair(exp(top.gap(part.peak, rules.scale) + part.log_total), top);
  };
  // Broadcast over the values first, so that one kernel does all the reductions.
  const auto spread = [&](const Expr& x) {
    return broadcast_to(expand_dims(x, -1), splits.values.shape());
  };
  const Expr share =
      shares({spread(splits.statistics.peak), spread(splits.statistics.log_total)}).first;
  const Expr total = sum(share, 0);
  const auto [terms, top] = shares(splits.statistics);
  const Expr all = sum(terms, 0);
  return {converted(where(total == 0, blind_result(rules), sum(share * splits.values, 0) / total),
                    dtype),
          {squeeze(top.peak, 0), log(where(all == 0, 1, all))}};
}

std::optional<std::vector<Gradient>> fuse_forward(const Node& node, const Signature& signature,
                                                  const Gpu& gpu) {
  const AttentionRules& rules = *node.as<kind::Attention>()->rules;
  const bool paged = rules.paged;
  const auto by_head = [&](const Expr& x) { return paged ? permute_dims(x, {0, 2, 1, 3}) : x; };
  const Expr given(node.operands[0]);
  const Expr q = by_head(paged ? expand_dims(given, 0) : given);
  const Expr k = by_head(Expr(node.operands[1]));
  const Expr v = by_head(Expr(node.operands[2]));
  const std::int64_t keys = k.shape()[2] * (paged ? node.operands[3]->shape[1] : 1);
  const Sizes sizes{
      {node.operands[paged ? 3 : 0]->shape[0], q.shape()[1], paged ? keys : q.shape()[2], keys},
      q.shape()[2],
      k.shape()[1],
      std::max(q.shape()[3], v.shape()[3])};
  if (!family_takes(sizes, q, k, rules)) return std::nullopt;

  AttentionConfig tiles = choose_tiles(sizes, rules, k, v, gpu);
  const std::int64_t tile_tokens = tiles.tile_rows / tiles.group;
  const std::int64_t items = q.shape()[1] / tiles.group *
                             (paged ? std::max(sizes.space[0], sizes.tokens / tile_tokens)
                                    : sizes.space[0] * ceil_div(sizes.tokens, tile_tokens));
  const bool persistent = gpu.warp_specializes();
  const int places =
      gpu.sm_count * (persistent ? 1 : MultistageBlock(tiles, *k.node(), *v.node(), gpu).resident);
  const std::int64_t splits =
      count_splits(items, keys / (4 * tiles.tile_keys), places, !persistent && tiles.packed);
  // A query may be blind in one split alone.
  if (splits > 1 && rules.normalizes()) tiles.normalization = Normalization::safe_softmax;

  // Heads lie within tokens, as the product that usually follows wants them.
  const Shape rows{splits, q.shape()[0], sizes.tokens, q.shape()[1]};
  Shape shape = rows;
  shape.push_back(round_up(v.shape()[3], 8));
  const NodePtr fused = attention_node(
      tiles, splits > 1 ? float32 : node.dtype, shape,
      {q.node(), k.node(), v.node(), persistent && items > places && (rules.mask || paged)}, rules,
      node.operands,
      {sizes.space, tile_tokens, tiles.tile_keys, !tiles.packed,
       paged ? node.operands[4] : nullptr},
      signature);
  const Expr out(slice(fused, 4, 0, v.shape()[3]));
  Expr values = squeeze(Expr(slice(out.node(), 0, 0, 1)), 0);
  Expr lse = squeeze(Expr(slice(result_of(fused, 1, float32, rows), 0, 0, 1)), 0);
  Expr statistics(result_of(fused, 3, float32, {2 * splits, rows[1], rows[2], rows[3]}));
  if (splits > 1) {
    const AttentionResults all =
        combine_splits({out, {statistics[Slice{0, splits}], statistics[Slice{splits, 2 * splits}]}},
                       rules, node.dtype);
    values = all.values;
    lse = all.statistics.lse(rules.scale);
    statistics = all.statistics.stacked();
  }
  if (paged) return {{squeeze(values, 0), squeeze(lse, 0), squeeze(statistics, 1)}};
  return {{permute_dims(values, {0, 2, 1, 3}), permute_dims(lse, {0, 2, 1}), statistics.mT()}};
}

}  // namespace

MultistageBlock::MultistageBlock(const AttentionConfig& tiles, const Node& k, const Node& v,
                                 const Gpu& gpu)
    : threads(std::max(2 * tiles.tile_rows / tiles.slabs, 128)) {
  const bool widens = itemsize(k.dtype) == 1;
  if (tiles.tile_rows == 16 && !widens) depth = 2;
  int key_bytes = depth * (row_bytes(k.shape[3]) + row_bytes(v.shape[3]));
  if (widens) key_bytes += row_bytes(k.shape[3], 1) + row_bytes(v.shape[3], 1);
  shared_bytes =
      tiles.tile_rows * row_bytes(k.shape[3]) + tiles.tile_keys * key_bytes + 2 * vector_bytes;
  // A third block leaves a thread 168 registers.
  const std::int64_t sums = tiles.slabs * (round_up(v.shape[3], 32) + tiles.tile_keys) / 2;
  const int by_registers = (sums <= 96 && !widens ? 384 : 256) / threads;
  resident = std::min(gpu.resident_blocks(shared_bytes), by_registers);
}

Nodes fuse_attention(const Nodes& outputs, const Signature& signature, const Gpu& gpu) {
  const Nodes found = with_chains_fused(without_marks(outputs), !gpu.has_tcgen05());
  return expand_attention(found, [&](const Node& node) {
    if (node.is<kind::AttentionGradient>()) return fuse_backward(node, signature, gpu);
    const auto fused = fuse_forward(node, signature, gpu);
    return fused ? *fused : results_by_definition(node, {.is_plan = true});
  });
}

}  // namespace warpfuse
