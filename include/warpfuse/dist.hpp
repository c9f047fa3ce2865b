// Several GPUs, each with a process of its own: collectives inside a function, and the parallel
// layers made of them. Every rank of a group must make the same calls, with the same shapes.
#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <optional>
#include <string_view>

#include "warpfuse/attention.hpp"
#include "warpfuse/nn.hpp"

struct ncclComm;

namespace warpfuse::dist {

struct Ranks;
/// The bytes of an `ncclUniqueId`.
using UniqueId = std::array<char, 128>;
using Seconds = std::chrono::duration<double>;
constexpr Seconds default_timeout{300};

/// One rank makes it, and hands it to the others.
UniqueId unique_id();

/// This process's place among the ranks. A jitted function captures it. Once a rank has died, kept
/// the others waiting past the time-out, or disagreed with them, every call on the group throws.
class Group {
 public:
  /// On the current GPU. It waits for the other ranks.
  Group(const UniqueId& id, int rank, int size, Seconds timeout = default_timeout);
  /// The ranks of a communicator, which stays the caller's: the group makes one of its own.
  explicit Group(ncclComm* communicator, Seconds timeout = default_timeout);
  /// Stands in for a group in `explain`, `precompile` and `profile`.
  static Group spec(int rank, int size);

  explicit Group(std::shared_ptr<const Ranks> ranks) : ranks_(std::move(ranks)) {}
  const std::shared_ptr<const Ranks>& ranks() const { return ranks_; }
  int rank() const;
  int size() const;

 private:
  std::shared_ptr<const Ranks> ranks_;
};

// ---- Collectives. Their gradients are those of the sum of all ranks' losses.

/// `op` is "sum", "mean", "max" or "min".
Expr all_reduce(const Expr& x, const Group& group, std::string_view op = "sum");
/// All ranks' arrays, joined along `axis`.
Expr all_gather(const Expr& x, const Group& group, int axis = 0);
/// This rank's share, along `axis`, of the sum.
Expr reduce_scatter(const Expr& x, const Group& group, int axis = 0);
/// Rank r gets share r along `split_axis` from each rank, and joins them along `concat_axis`.
Expr all_to_all(const Expr& x, const Group& group, int split_axis = 0, int concat_axis = 0);
/// The array of the rank `by` before this one, round the ring.
Expr shift(const Expr& x, const Group& group, int by = 1);

// ---- Compositions

/// This rank's part of `pad(whole, width, mode)` along `axis`, over which the ranks' arrays lie
/// side by side: `x`, between `width` elements from each neighbour.
Expr halo(const Expr& x, const Group& group, std::int64_t width = 1, int axis = 0,
          std::string_view mode = "constant", const Expr& constant_values = 0);

/// Tensor parallelism, for a loss that every rank computes alike. Each rank has a share of the
/// weight's rows and of the bias, and all of `x`. It gets that share of the outputs.
Expr column_parallel_linear(const Expr& x, const Expr& weight, const Group& group,
                            const std::optional<Expr>& bias = std::nullopt);
/// Each rank has a share of the weight's columns and of x's, and all of the bias and the result.
Expr row_parallel_linear(const Expr& x, const Expr& weight, const Group& group,
                         const std::optional<Expr>& bias = std::nullopt);

/// Where this rank's tokens lie in a sequence of `length`. "contiguous" gives each rank one run.
/// "zigzag" gives it one from each end, which balances causal attention.
Expr positions(std::int64_t length, const Group& group, std::string_view layout = "zigzag");
/// Those tokens of a whole sequence, which lies along `axis`.
Expr shard(const Expr& x, const Group& group, int axis = 0, std::string_view layout = "zigzag");

/// Attention over all ranks' tokens, each rank holding those at its `positions`. Masks and scores
/// see positions in the whole sequence. Neither pass holds more than two ranks' keys at once.
Attended ring_attention_with_lse(const Expr& q, const Expr& k, const Expr& v, const Group& group,
                                 const AttentionOptions& options = {},
                                 std::string_view layout = "zigzag");
inline Expr ring_attention(const Expr& q, const Expr& k, const Expr& v, const Group& group,
                           const AttentionOptions& options = {},
                           std::string_view layout = "zigzag") {
  return ring_attention_with_lse(q, k, v, group, options, layout).values;
}

/// `nn::moe`, with each rank holding its own tokens and an equal run of the experts. A rank sends
/// `capacity` tokens to each, by default all that it has. Any that do not fit come back as NaN, and
/// their rank raises.
Expr moe(const Expr& x, const Expr& router_logits, const nn::ExpertWeights& gate,
         const nn::ExpertWeights& up, const nn::ExpertWeights& down, std::int64_t top_k,
         const Group& group, const nn::MoeOptions& options = {},
         std::optional<std::int64_t> capacity = std::nullopt);

}  // namespace warpfuse::dist
