// The two halves of a mixture of experts, between which tokens may travel to other ranks.
#pragma once

#include "warpfuse/nn.hpp"

namespace warpfuse::nn {

/// Both are [tokens, top_k].
struct Picks {
  Expr experts, weights;
};

struct Experts {
  const ExpertWeights &gate, &up, &down;
};

/// Checks `moe`'s arguments, of whose experts these are one of `shares`, and routes the tokens.
Picks pick_experts(const Expr& x, const Expr& router_logits, const Experts& experts,
                   std::int64_t top_k, const MoeOptions& options, int shares = 1);

/// The weighted sum of each token's experts, for `x` of [tokens, width]. If there are `others`, a
/// pick one past the last expert adds nothing.
Expr mix_experts(const Expr& x, const Picks& picks, const Experts& experts,
                 const MoeOptions& options, bool others = false);

}  // namespace warpfuse::nn
