// What the forward and the backward passes need to restate attention as Kernels.
#pragma once

#include "gradient/reverse.hpp"
#include "kernels/attention/attention.hpp"
#include "math/rules.hpp"
#include "math/weightings.hpp"

namespace warpfuse {

struct TileGrid {
  Shape space;               // [batch, heads, queries, keys]
  std::int64_t queries = 1;  // in a tile
  std::int64_t keys = 1;
  /// Whether a pass over every score's place is worth it, where nothing cheaper decides.
  bool may_scan = true;
  NodePtr lengths;  // if paged: the mask is never asked about a position past its sequence's end
};

/// 0, 1 or 2 for the tile whose numbers are the last two coordinates. In doubt, a tile is partial.
Expr tile_states(const NodePtr& mask, std::span<const NodePtr> captured, const TileGrid& grid);

struct Sizes {
  Shape space;               // [batch, heads, queries, keys]
  std::int64_t tokens = 0;   // in each batch entry of q
  std::int64_t queries = 0;  // in a sequence; on average, if paged
  std::int64_t key_heads = 0;
  std::int64_t head_size = 0;
  std::int64_t widest = 0;     // of the head and value sizes
  std::int64_t most_rows = 0;  // or matrices, in any array
  DType dtype{};               // of q

  /// `inputs` are the Attention node's.
  Sizes(const AttentionRules& rules, std::span<const NodePtr> inputs);
};

/// As far as the counts and the rules go.
bool family_takes(const Sizes& sizes, const AttentionRules& rules);

/// `k` and `v` are as the kernel reads them.
void choose_forward_tiles(AttentionConfig& tiles, const Sizes& sizes, const AttentionRules& rules,
                          const Node& k, const Node& v, const Gpu& gpu);

/// Those that a pass has no use for are null.
struct AttentionArrays {
  NodePtr q, k, v;
  bool counts_items = false;  // blocks take their items from a counter
  NodePtr d_out = nullptr;
  NodePtr statistics =
      nullptr;             // float32 [batch, heads, queries / 8, 4, 8]: see gradient_producer.cuh
  NodePtr sums = nullptr;  // float32 zeros to add to
};

/// A batch of matrices, with length 1 along the axes of its batch that are broadcast.
NodePtr without_repeats(NodePtr node);

/// Has the arrays that the rules capture read from copies, which are added to `ports`, where that
/// pays.
void align_tables(Nodes& captured, const Shape& space, const Signature& signature, Ported& ports);

/// `inputs` are the Attention node's.
NodePtr attention_node(const AttentionConfig& config, DType dtype, const Shape& shape,
                       const AttentionArrays& arrays, const AttentionRules& rules,
                       std::span<const NodePtr> inputs, const TileGrid& grid,
                       const Signature& signature, const NodePtr& slope = nullptr);

/// The results of an AttentionGradient node: from Kernels as far as the family takes it, and else
/// by definition.
std::vector<Gradient> fuse_backward(const Node& node, const Signature& signature, const Gpu& gpu);

}  // namespace warpfuse
