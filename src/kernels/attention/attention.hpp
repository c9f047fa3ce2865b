// The attention family: the forward and backward passes in 16 bits, on Hopper.
#pragma once

#include "gradient/reverse.hpp"
#include "kernels/matmul/tiled.hpp"
#include "lower/body.hpp"
#include "warpfuse/attention.hpp"

namespace warpfuse {

using Pass = kind::FusedAttention::Pass;

/// Whether a block keeps a tile of keys while the queries stream past, and not the other way round.
constexpr bool keeps_keys(Pass pass) { return pass >= Pass::dk && pass <= Pass::by_key; }
constexpr bool sums_scores(Pass pass) { return pass >= Pass::by_key; }

/// The operands of a FusedAttention node, whose shape is [parts of the keys, batch, queries, heads,
/// value size], or the same of the array whose gradient it is. Paged queries are one batch entry,
/// and pages are the keys' batch.
///
/// The rules are never stored. Each has the shape [batch, heads, queries, keys], and some use a
/// Parameter of that shape: the scores so far.
namespace fused {
enum : std::uint8_t {
  q,
  k,
  v,
  d_out,       // this and the next two are Constants going forward
  statistics,  // float32 [batch, heads, queries / 8, 4, 8]: see gradient_producer.cuh
  sums,        // float32 zeros to add to, in the passes that have a result 2
  taken,  // an int32 zero, on which blocks count the items they take; a Constant if they need not
  first_rule,
  score = first_rule,
  partial_score,  // which looks nothing up for a hidden score
  slope,          // of the score: by the product, or else by a lookup
  partial_slope,
  weight,
  visible,
  key_is_seen,
  tile_state,  // at tiles' numbers in place of positions
  page,        // at pages' numbers
  length,
  query_end,
  value_scale,
  operand_count,
};
}

/// The results of an Attention or AttentionGradient node, in terms of FusedAttention as far as the
/// family takes it, and else by definition.
std::vector<Gradient> fuse_attention(const Node& node, const Gpu& gpu, bool deterministic);

/// Whether the kernel can write this FusedAttention or Result node there.
bool attention_can_write(const Node& node, const Buffer& buffer);

struct AttentionArrays {
  std::array<TiledArray, 4> inputs;  // up to `d_out`
  Address statistics;
  std::optional<Buffer> sums;
  std::optional<Address> taken;
  Buffer out;
  std::optional<Buffer> second;   // result 1
  std::optional<Buffer> softmax;  // result 3, going forward: the parts' peaks, then log totals
};

/// `rules` is the body whose results are the node's rules.
Step attention_step(const Node& node, const Body& rules, const AttentionArrays& arrays,
                    const Gpu& gpu);
Step attention_gradient_step(const Node& node, const Body& rules, const AttentionArrays& arrays,
                             const Gpu& gpu);

}  // namespace warpfuse
