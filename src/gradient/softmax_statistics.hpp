// What attention remembers of each query's softmax.
#pragma once

#include <cmath>

#include "graph/node.hpp"
#include "warpfuse/gradients.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {

/// A log-sum-exp in two parts, scale × peak + log_total. One float would not do: under a mask that
/// adds -1e9 to all of 32 scores, it would lose log(32), and each weight would come out as 1.
struct SoftmaxStatistics {
  Expr peak;       // a score near the largest, unscaled; -inf if the query sees no key
  Expr log_total;  // of exp(scale (score - peak)); zero if the query sees no key

  /// From the two along a first axis, which is how an Attention node gives them.
  static SoftmaxStatistics unstacked(const Expr& both) { return {stop_gradient(both[0]), both[1]}; }
  Expr stacked() const { return stack({peak, log_total}); }

  Expr blind() const { return peak == -INFINITY; }
  Expr lse(double scale) const { return scaled(peak, scale) + log_total; }
  /// How far an unscaled score lies above the peak, once scaled.
  Expr gap(const Expr& score, double scale) const {
    return scaled(score - where(blind(), 0, peak), scale);
  }
  Expr log_weight(const Expr& score, double scale) const { return gap(score, scale) - log_total; }
  /// The log of the weight of all the keys that `part` describes.
  Expr log_share(const SoftmaxStatistics& part, double scale) const {
    return log_weight(part.peak, scale) + part.log_total;
  }

  static Expr scaled(const Expr& x, double scale) { return scale == 1 ? x : x * scale; }
};

/// Result 2 of an Attention node.
inline Expr stacked_statistics(const NodePtr& attention) {
  Shape shape(attention->shape.begin(), attention->shape.end() - 1);
  shape.insert(shape.begin(), 2);
  return Expr(result_of(attention, 2, compute_type(attention->dtype), shape));
}

}  // namespace warpfuse
