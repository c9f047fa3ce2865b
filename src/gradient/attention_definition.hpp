// Attention as plain array math, a chunk of queries at a time. It is what the CPU runs, and what a
// GPU runs where the attention family does not apply.
#pragma once

#include <functional>

#include "gradient/reverse.hpp"
#include "gradient/softmax_statistics.hpp"
#include "graph/node.hpp"
#include "math/rules.hpp"
#include "warpfuse/attention.hpp"

namespace warpfuse {

/// A paged Attention node has its values' scale here, as the first of what it captures.
constexpr int value_scale_operand = 6;

/// Of query head `h` among `heads`. `scale` is a scalar, or has an element for each key head.
Expr scale_of_head(const Expr& scale, const Expr& h, std::int64_t heads);

/// What a query that sees no key gives.
inline double blind_result(const AttentionRules& rules) {
  return rules.normalization == Normalization::softmax ? NAN : 0;
}

/// Over all the keys, or over a part of them.
struct AttentionResults {
  Expr values;
  SoftmaxStatistics statistics;
};

/// How the definition is to be used.
struct DefinitionUse {
  bool differentiable = false;  // nothing that the mask hides may spoil a gradient
  bool is_plan = false;         // 16-bit operands go to the tensor cores, as a kernel's would
};

/// The `wanted` results of an AttentionGradient node.
std::vector<Gradient> attention_gradient_by_definition(const Node& node,
                                                       const std::vector<bool>& wanted,
                                                       DefinitionUse use);

/// The results of an Attention or AttentionGradient node, by their index.
using Expansion = std::function<std::vector<Gradient>(const Node&)>;
/// Its memory grows with the number of keys, and not with its square.
std::vector<Gradient> results_by_definition(const Node& node, DefinitionUse use = {});

/// A graph that is `without_marks`, as it can run: with those nodes replaced.
Nodes expand_attention(const Nodes& outputs, const Expansion& expansion);

}  // namespace warpfuse
