// Pooling and its gradients in array math, for `nn` and for the PyTorch back end. Each element of a
// gradient gathers from its windows, so none needs atomics.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "graph/slide.hpp"
#include "warpfuse/expr.hpp"

namespace warpfuse::nn {

/// Windows along the last axes of an array, or along those before its `trailing` ones. An *offset*
/// numbers the places in a window, and usually fits a byte.
struct Pool {
  std::vector<Slide> slides;
  int trailing = 0;

  /// From a tap's offset to that of the next, along each axis.
  Strides offset_steps() const;
};

/// Each window's maximum, and its offset. That is the first of equal values, and the last NaN.
std::pair<Expr, Expr> pool_maxima(const Expr& x, const Pool& pool);
Expr pool_maxima_gradient(const Expr& cotangent, const Expr& offsets, const Pool& pool);
/// The row-major positions of those elements among the pixels of their image.
Expr pool_indices(const Expr& offsets, const Pool& pool);

/// Of each element in its window's mean.
Expr pool_shares(const Pool& pool, bool counts_padding, std::optional<std::int64_t> divisor);
/// Each window's sum, times its share. It may have a wider type than `x`.
Expr pool_means(const Expr& x, const Pool& pool, const Expr& shares);
Expr pool_means_gradient(const Expr& cotangent, const Pool& pool, const Expr& shares);

}  // namespace warpfuse::nn
