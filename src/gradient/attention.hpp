// Gradients through attention.
#pragma once

#include "gradient/reverse.hpp"
#include "gradient/softmax_statistics.hpp"
#include "math/rules.hpp"

namespace warpfuse {

/// The operands of an AttentionGradient node. With the weights p = exp(score - lse), a score's
/// cotangent is p (d_out . v - delta), so nothing else of the forward pass is needed.
struct AttentionGradientParts {
  const AttentionRules& rules;
  std::span<const NodePtr> inputs;  // attention's operands
  Expr d_out;
  SoftmaxStatistics statistics;
  Expr delta;  // d_out . out, less the cotangent of the log-sum-exp

  explicit AttentionGradientParts(const Node& node)
      : rules(*node.as<kind::AttentionGradient>()->rules),
        inputs(node.operands.begin(), node.operands.end() - 3),
        d_out(node.operands.end()[-3]),
        statistics(SoftmaxStatistics::unstacked(Expr(node.operands.end()[-2]))),
        delta(node.operands.end()[-1]) {}
};

/// Of the operands of an Attention or AttentionGradient node.
std::vector<Gradient> attention_gradients(const NodePtr& node, const ResultCotangents& cotangents,
                                          const std::vector<bool>& wanted);

/// `roots`, in which the values and the stacked statistics of `attended` are the two that are
/// `known`. A framework that has kept those then gets attention's gradient without its forward
/// pass. One that has kept only the log-sum-exp gives that instead.
Exprs with_known_results(const Exprs& roots, const Expr& attended, const Exprs& known);

}  // namespace warpfuse
