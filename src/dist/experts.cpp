// Expert parallelism. NCCL takes its counts from the host, which must not wait for the routing. So
// every rank sends each other one the same number of slots. A token goes to a rank once, with all
// its picks, and comes back as the sum of that rank's experts.
#include <fmt/ranges.h>
#include <cmath>

#include "dist/history.hpp"
#include "math/checks.hpp"
#include "math/promotion.hpp"
#include "nn/moe.hpp"
#include "support.hpp"
#include "warpfuse/dist.hpp"

namespace warpfuse::dist {

Expr moe(const Expr& x, const Expr& router_logits, const nn::ExpertWeights& gate,
         const nn::ExpertWeights& up, const nn::ExpertWeights& down, std::int64_t top_k,
         const Group& group, const nn::MoeOptions& options, std::optional<std::int64_t> capacity) {
  const nn::Experts experts{gate, up, down};
  const nn::Picks picks = nn::pick_experts(x, router_logits, experts, top_k, options, group.size());
  if (capacity && *capacity < 1) fail("moe: the capacity is {}, but must be at least 1", *capacity);
  const std::int64_t tokens = picks.experts.shape()[0], width = x.shape().back();
  const std::int64_t own = gate.values.shape()[0],
                     slots = std::min(capacity.value_or(tokens), tokens);
  note_call(group.ranks(), fmt::format("moe with {} experts each", own));

  // These are [ranks, tokens]. Where a token does not go to a rank, its slot is -1.
  const Expr rank = expand_dims(arange(group.size()), 1);
  const Expr goes = any(floor_divide(picks.experts, own) == expand_dims(rank, 2), -1);
  const Expr slot = where(goes, cumulative_sum(astype(goes, int32), 1) - 1, -1);
  const Expr token_in_slot =
      full({group.size(), slots}, -1).at(rank, slot).set(arange(tokens), IndexMode::drop, true);
  const auto sent = [&](const Expr& of_tokens, const Expr& empty) {
    return all_to_all(
        of_tokens.at(reshape(token_in_slot, {group.size() * slots})).get(IndexMode::drop, empty),
        group);
  };

  const Expr rows = sent(reshape(autocast(x), {tokens, width}), 0);
  const Expr weights = sent(picks.weights, 0);
  const Expr picked = sent(picks.experts, -1) - group.rank() * own;
  const Expr here = where((picked >= 0) & (picked < own), picked, own);
  const Expr mixed = nn::mix_experts(rows, {here, weights}, experts, options, true);

  const Expr returned = reshape(all_to_all(mixed, group), {group.size(), slots, width});
  Expr total = sum(widened(returned.at(rank, slot).get(IndexMode::drop, 0)), 0);
  if (slots < tokens) {
    const Expr last = maximum(max(slot, 0), 0);
    total = where(expand_dims(checked_below(slots, last, OutOfRange::expert_slot) == last, 1),
                  total, NAN);
  }
  return reshape(converted(total, mixed.dtype()), x.shape());
}

}  // namespace warpfuse::dist
