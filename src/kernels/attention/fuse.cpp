// Restates attention's forward pass as the kernel takes it.
#include <algorithm>
#include <unordered_set>

#include "gradient/attention_definition.hpp"
#include "gradient/chain_fusion.hpp"
#include "graph/views.hpp"
#include "kernels/attention/attention.hpp"
#include "kernels/attention/operands.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

constexpr int max_split_head_size = 128;
constexpr int max_wide_value_size = 2 * max_head_size;

bool has_forward_kernel(const Node& node, const Gpu& gpu) {
  const AttentionRules& rules = *node.as<kind::Attention>()->rules;
  const Sizes sizes(rules, node.operands);
  if (!family_takes(sizes, rules)) return false;
  // Splitting the operands into pieces pays only if each is read many times, and more so
  // where that pads them.
  if (node.dtype == float32) {
    return !rules.paged && rules.normalizes() && sizes.widest <= max_split_head_size &&
           sizes.tokens >= 128 &&
           sizes.space[3] * std::min<std::int64_t>(sizes.widest, panel_width) >= 128 * panel_width;
  }
  if (has_both_kernels(sizes.dtype, sizes.widest)) return true;
  // Off Hopper, wider heads are no faster than two products, unless they skip tiles or a gather.
  const bool gains = gpu.warp_specializes() || rules.paged || (rules.mask && !gpu.has_tcgen05());
  return gains && is_half(node.operands[1]->dtype) && sizes.widest <= max_wide_head_size &&
         node.shape.back() <= max_wide_value_size;
}

/// Three pieces of bfloat16 side by side, each in whole panels. An infinity is the last piece,
/// since that meets no piece of the other operand that may be zero by chance.
Expr split_float32(const Expr& given) {
  const Expr x(without_repeats(given.node()));
  const std::int64_t lacking = round_up(x.shape()[3], panel_width) - x.shape()[3];
  const Expr padded = expand_dims(pad(x, {{0, 0}, {0, 0}, {0, 0}, {0, lacking}}), 3);
  Shape shape = padded.shape();
  shape[3] = 3;
  const Expr whole = broadcast_to(padded, shape);  // so that all is one map
  const auto rounded = [](const Expr& y) { return widened(astype(y, bfloat16)); };
  const double largest = 0x1.fep127;  // of bfloat16
  const Expr first = where(isinf(whole), sign(whole), rounded(clip(whole, -largest, largest)));
  const Expr second = where(isinf(whole), 0, rounded(whole - first));
  const Expr number = expand_dims(arange(3), 1);
  const Expr pieces = where(number == 0, first, where(number == 1, second, whole - first - second));
  const Expr rows = reshape(astype(pieces, bfloat16), with_matrix(batch_of(x), x.shape()[2], -1));
  return broadcast_to(rows, with_matrix(batch_of(given), x.shape()[2], rows.shape()[3]));
}

/// Whether a follower's half of `v` too lies within a tile of `k`.
bool is_latent(const NodePtr& k, const NodePtr& v) {
  if (k->shape[3] <= max_head_size ||
      round_up(v->shape[3], 2 * panel_width) > round_up(k->shape[3], panel_width) ||
      v->shape[3] > k->shape[3])
    return false;
  const NodePtr first = slice(k, 3, 0, v->shape[3]);
  return first == v ||
         (v->is<kind::View>() && first->kind == v->kind && first->operands == v->operands);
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

std::vector<Gradient> fuse_forward(const Node& node, const Signature& signature, const Gpu& gpu) {
  const AttentionRules& rules = *node.as<kind::Attention>()->rules;
  const Sizes sizes(rules, node.operands);
  const bool paged = rules.paged;
  const std::int64_t keys = sizes.space[3], value_size = node.shape.back();
  AttentionConfig tiles = config_for(Pass::forward, rules, gpu);
  tiles.pieces = node.dtype == float32 ? 3 : 1;
  tiles.latent = tiles.warp_specialized && is_latent(node.operands[1], node.operands[2]);
  const auto as_read = [&](const Expr& x) {
    return paged ? permute_dims(x, {0, 2, 1, 3}) : tiles.pieces > 1 ? split_float32(x) : x;
  };
  const Expr given(node.operands[0]);
  const Expr q = as_read(paged ? expand_dims(given, 0) : given);
  const Expr k = as_read(Expr(node.operands[1])), v = as_read(Expr(node.operands[2]));
  choose_forward_tiles(tiles, sizes, rules, *k.node(), *v.node(), gpu);

  const std::int64_t tile_tokens = tiles.tile_rows / tiles.group;
  const std::int64_t items = q.shape()[1] / tiles.group *
                             (paged ? std::max(sizes.space[0], sizes.tokens / tile_tokens)
                                    : sizes.space[0] * ceil_div(sizes.tokens, tile_tokens));
  const bool persistent = tiles.warp_specialized;
  const int places =
      gpu.sm_count * (persistent ? 1 : MultistageBlock(tiles, *k.node(), *v.node(), gpu).resident);
  // A split's results are written and read again in float32, which must cost less than its keys.
  const std::int64_t least_keys = std::max<std::int64_t>(
      4 * tiles.tile_keys, 3 * std::min(tile_tokens, sizes.queries) * tiles.group);
  const std::int64_t splits =
      count_splits(items, keys / least_keys, places, !persistent && tiles.packed);
  // A query may be blind in one split alone.
  if (splits > 1 && rules.normalizes()) tiles.normalization = Normalization::safe_softmax;

  // Heads lie within tokens, as the product that usually follows wants them.
  const Shape rows{splits, q.shape()[0], sizes.tokens, q.shape()[1]};
  Shape shape = rows;
  shape.push_back(round_up(value_size, 8));
  const NodePtr fused = attention_node(
      tiles, splits > 1 ? float32 : node.dtype, shape,
      {(tiles.packed ? permute_dims(q, {0, 2, 1, 3}) : q).node(), k.node(),
       tiles.latent ? nullptr : v.node(), persistent && items > places && (rules.mask || paged)},
      rules, node.operands,
      {sizes.space, tile_tokens, tiles.tile_keys, !paged && sizes.tokens > 64,
       paged ? node.operands[4] : nullptr},
      signature);
  const Expr out(slice(fused, 4, 0, value_size));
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
  if (paged) return {squeeze(values, 0), squeeze(lse, 0), squeeze(statistics, 1)};
  return {permute_dims(values, {0, 2, 1, 3}), permute_dims(lse, {0, 2, 1}), statistics.mT()};
}

/// The multistage kernel has no follower, so it runs once for each half of wide values.
std::vector<Gradient> fuse_by_halves(const Node& node, const Signature& signature, const Gpu& gpu) {
  const auto part = [&](std::int64_t first, std::int64_t count) {
    Nodes operands = node.operands;
    operands[2] = slice(operands[2], 3, first, count);
    Shape shape = node.shape;
    shape.back() = count;
    return fuse_forward(*make_node(node.kind, node.dtype, shape, operands), signature, gpu);
  };
  std::vector<Gradient> results = part(0, max_head_size);
  results[0] =
      concat({*results[0], *part(max_head_size, node.shape.back() - max_head_size)[0]}, -1);
  return results;
}

/// Rules tell Attention nodes apart even after those have been rebuilt.
using RulesSet = std::unordered_set<const AttentionRules*>;

RulesSet with_statistics_read(const Nodes& outputs) {
  RulesSet found;
  for (const NodePtr& node : topological_order(outputs)) {
    if (node->kind != Kind(kind::Result{2})) continue;
    if (const auto* attention = node->operands[0]->as<kind::Attention>())
      found.insert(attention->rules.get());
  }
  return found;
}

}  // namespace

Nodes fuse_attention(const Nodes& outputs, const Signature& signature, const Gpu& gpu) {
  const auto has_kernel = [&](const Node& node) { return has_forward_kernel(node, gpu); };
  const Nodes found = with_chains_fused(without_marks(outputs), has_kernel, !gpu.has_tcgen05());
  // A gradient in float32 makes its scores by native products, and the statistics must be of those.
  std::optional<RulesSet> differentiated;  // most graphs never ask
  const auto needs_native = [&](const Node& node) {
    if (node.dtype != float32) return false;
    if (!differentiated) differentiated = with_statistics_read(found);
    return differentiated->contains(node.as<kind::Attention>()->rules.get());
  };
  return expand_attention(found, [&](const Node& node) {
    if (node.is<kind::AttentionGradient>()) return fuse_backward(node, signature, gpu);
    if (!has_kernel(node) || needs_native(node))
      return results_by_definition(node, {.is_plan = true});
    const bool is_whole = gpu.warp_specializes() || node.shape.back() <= max_head_size;
    return (is_whole ? fuse_forward : fuse_by_halves)(node, signature, gpu);
  });
}

}  // namespace warpfuse
