// The attention family: FlashAttention's forward and backward passes in 16 bits.
#pragma once

#include "kernels/family.hpp"
#include "math/rules.hpp"
#include "support.hpp"

namespace warpfuse {

/// What a kernel makes. Result 1 is the log-sum-exp going forward, and dv beside dk. Result 2 is
/// the port `sums`, once the kernel has added to it: dq in `all`, and in the last four passes the
/// cotangents of something that the score looks up. Result 3 is the forward pass's statistics: the
/// splits' peaks, and then their log totals.
enum class Pass : std::uint8_t {
  forward,
  dq,
  dk,
  dv,
  dk_dv,
  all,
  by_key,
  by_query,
  by_distance,
  by_score,
};

/// Whether a block keeps a tile of keys while the queries stream past, and not the other way round.
inline bool keeps_keys(Pass pass) {
  return is_among(pass, {Pass::dk, Pass::dv, Pass::dk_dv, Pass::all, Pass::by_key});
}
inline bool sums_scores(Pass pass) {
  return is_among(pass, {Pass::by_key, Pass::by_query, Pass::by_distance, Pass::by_score});
}

/// Its Kernel is [splits of the keys, batch, queries, heads, value size], or the same of the array
/// whose gradient it is. Paged queries are one batch entry, and pages are the keys' batch.
/// operands.cpp lists the ports.
struct AttentionConfig {
  Pass pass = Pass::forward;
  bool warp_specialized = false;
  int tile_rows = 0;
  int tile_keys = 0;
  int slabs = 1;       // of 64 rows, for each warpgroup
  int group = 1;       // GQA: heads whose queries share a tile
  int held_steps = 0;  // of 16 columns of the queries, which stay in registers
  int pieces = 1;      // of bfloat16, for each element of q, k and v
  double scale = 1;
  Normalization normalization{};
  bool drops = false;
  bool paged = false;
  bool packed = false;     // q has its heads within its tokens, and is fetched a token at a time
  bool defers_dq = false;  // see attention_gradient.cuh
  bool latent = false;     // the values are the keys' first columns, and have no port
  bool operator==(const AttentionConfig&) const = default;
};

inline AttentionConfig config_for(Pass pass, const AttentionRules& rules, const Gpu& gpu) {
  return {.pass = pass,
          .warp_specialized = gpu.warp_specializes(),
          .scale = rules.scale,
          .normalization = rules.normalization,
          .drops = rules.seed != nullptr,
          .paged = rules.paged};
}

constexpr int panel_width = 64;
constexpr int bookkeeping_bytes = 512;  // barriers, and what describes items and tiles

/// In shared memory, of a row of so many elements.
inline int row_bytes(std::int64_t length, int element_bytes = 2) {
  return static_cast<int>(round_up(length * element_bytes, 2 * panel_width));
}

/// A block of the multistage forward kernel, before anything is staged.
struct MultistageBlock {
  int threads = 0;
  int depth = 1;
  int shared_bytes = 0;
  int resident = 0;  // on an SM

  MultistageBlock(const AttentionConfig& tiles, const Node& k, const Node& v, const Gpu& gpu);
};

/// The buffers of a pass of the gradient.
struct GradientBuffers {
  int own_depth = 1;
  int depth = 0;  // of the other side's; zero if none fits
  int exchange_bytes = 0;
  int shared_bytes = 0;
};
GradientBuffers gradient_buffers(const AttentionConfig& tiles, std::int64_t head_size,
                                 std::int64_t value_size, const Gpu& gpu);

/// [batch, heads, queries, keys], which is the shape of each rule.
inline const Shape& score_space(const Node& kernel) { return operand_at(kernel, "score")->shape; }

/// Of all the keys and values, whether the mask shows them or not.
inline std::int64_t key_bytes(const Node& kernel) {
  const NodePtr k = operand_at(kernel, "k"), v = operand_at(kernel, "v");
  const std::int64_t row = k->shape[3] + (v ? v->shape[3] : 0);
  return score_space(kernel)[0] * k->shape[1] * score_space(kernel)[3] * row * itemsize(k->dtype);
}

Nodes fuse_attention(const Nodes& outputs, const Signature& signature, const Gpu& gpu);

/// `rules` is the body whose results are the Kernel's spliced ports.
Step attention_gradient_step(const Task& task, const Body& rules);

}  // namespace warpfuse
