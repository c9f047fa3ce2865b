// The public pooling functions: their checks, and their gradient rules.
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "gradient/custom.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "nn/depthwise.hpp"
#include "nn/pooling.hpp"
#include "support.hpp"
#include "warpfuse/nn.hpp"

namespace warpfuse::nn {
namespace {

struct PoolCall {
  std::string name;
  int rank = 0;
  PerAxis size;
  MaxPoolOptions options;

  Slide checked_slide(int axis, std::int64_t length) const {
    const auto setting = [&](std::string_view what, const PerAxis& given, int least) {
      return checked_setting(name, what, given.values, rank, axis, least);
    };
    Slide w{length,
            0,
            setting("kernel size", size, 1),
            setting("stride", options.stride.values.empty() ? size : options.stride, 1),
            setting("dilation", options.dilation, 1),
            setting("padding", options.padding, 0)};
    if (w.before > w.span() / 2)
      fail("{}: the padding {} is more than half of a window of {}", name, w.before, w.span());
    const std::int64_t room = length + 2 * w.before - w.span();
    w.outputs = floor_div(room + (options.ceil_mode ? w.stride - 1 : 0), w.stride) + 1;
    // The last window must start before the padding at the end.
    if (options.ceil_mode && (w.outputs - 1) * w.stride >= length + w.before) --w.outputs;
    if (w.outputs < 1 || length == 0)
      fail("{}: no window of {} fits in {} pixels with a padding of {}", name, w.span(), length,
           w.before);
    if (w.outputs == 1) w.stride = std::min(w.stride, length + w.span());
    return w;
  }

  Pool checked(const Expr& x) const {
    if (x.ndim() < rank + 1 || x.ndim() > rank + 2)
      fail("{}: the input {} must have {} or {} axes", name, x.shape(), rank + 1, rank + 2);
    Pool pool{.trailing = options.channels_last ? 1 : 0};
    double places = 1;
    for (int axis = 0; axis < rank; ++axis) {
      const Slide& w = pool.slides.emplace_back(
          checked_slide(axis, x.shape()[x.ndim() - pool.trailing - rank + axis]));
      places *= static_cast<double>(w.span() + w.stride);
      if (std::max(places, static_cast<double>(w.inputs + w.span())) >
          std::numeric_limits<int>::max())
        fail("{}: an axis or a window of the input {} is too large for 32 bits", name, x.shape());
    }
    return pool;
  }
};

/// Where windows overlap, a map would test each element against all that may cover it. A depthwise
/// kernel knows which do.
bool spreads_faster(const Pool& pool, const Expr& x) {
  const auto overlaps = [](const Slide& w) { return w.span() > w.stride; };
  const auto is_short = [](const Slide& w) { return w.stride <= max_unrolled_stride; };
  return x.size() > 0 && itemsize(x.dtype()) >= 2 && std::ranges::any_of(pool.slides, overlaps) &&
         std::ranges::all_of(pool.slides, is_short);
}

Expr spread_with_any_batch(const Pool& pool, const Expr& values, const std::optional<Expr>& offsets,
                           double share = 1) {
  if (values.ndim() == std::ssize(pool.slides) + 2)
    return spread_over_windows(pool, values, offsets, share);
  const auto batched = offsets ? std::optional(expand_dims(*offsets, 0)) : std::nullopt;
  return squeeze(spread_over_windows(pool, expand_dims(values, 0), batched, share), 0);
}

std::pair<Expr, Expr> max_pool_of_rank(int rank, const Expr& x, const PerAxis& size,
                                       const MaxPoolOptions& options) {
  const PoolCall call{fmt::format("max_pool{}d", rank), rank, size, options};
  const Pool pool = call.checked(x);
  if (x.dtype() == bool_) fail("{}: needs numbers, not bool", call.name);
  const auto [values, offsets] = pool_maxima(x, pool);
  const Expr indices = pool_indices(offsets, pool);
  if (!is_float(x.dtype())) return {values, indices};
  const auto backward = [&](const Exprs& kept, const Exprs& cotangents) {
    return Exprs{spreads_faster(pool, x)
                     ? spread_with_any_batch(pool, converted(cotangents[0], x.dtype()), kept[0])
                     : pool_maxima_gradient(cotangents[0], kept[0], pool)};
  };
  // Stored at once, the offsets come from the kernel that finds the values.
  return {with_rule({{values}, {materialized(offsets)}}, {x}, backward)[0], indices};
}

Expr avg_pool_of_rank(int rank, const Expr& x, const PerAxis& size, const AvgPoolOptions& options) {
  const PoolCall call{
      fmt::format("avg_pool{}d", rank),
      rank,
      size,
      {options.stride, options.padding, 1, options.ceil_mode, options.channels_last}};
  const Pool pool = call.checked(x);
  if (!is_float(x.dtype())) fail("{}: needs floats, not {}", call.name, name(x.dtype()));
  if (options.divisor_override == 0) fail("{}: the divisor must not be zero", call.name);
  const Expr shares = pool_shares(pool, options.count_include_pad, options.divisor_override);
  const auto backward = [&](const Exprs&, const Exprs& cotangents) {
    const Expr flow = converted(cotangents[0], x.dtype());
    if (const auto share = known_double(shares); share && spreads_faster(pool, x))
      return Exprs{spread_with_any_batch(pool, flow, std::nullopt, *share)};
    // Shares that vary take a pass of their own, which is worth it if the cotangent is small.
    if (spreads_faster(pool, x) && 2 * flow.size() < x.size())
      return Exprs{spread_with_any_batch(pool, widened(flow) * shares, std::nullopt)};
    return Exprs{pool_means_gradient(cotangents[0], pool, shares)};
  };
  return with_rule({{converted(pool_means(x, pool, shares), x.dtype())}, {}}, {x}, backward)[0];
}

}  // namespace

Expr max_pool1d(const Expr& input, const PerAxis& kernel_size, const MaxPoolOptions& options) {
  return max_pool_of_rank(1, input, kernel_size, options).first;
}
Expr max_pool2d(const Expr& input, const PerAxis& kernel_size, const MaxPoolOptions& options) {
  return max_pool_of_rank(2, input, kernel_size, options).first;
}
Expr max_pool3d(const Expr& input, const PerAxis& kernel_size, const MaxPoolOptions& options) {
  return max_pool_of_rank(3, input, kernel_size, options).first;
}

std::pair<Expr, Expr> max_pool1d_with_indices(const Expr& input, const PerAxis& kernel_size,
                                              const MaxPoolOptions& options) {
  return max_pool_of_rank(1, input, kernel_size, options);
}
std::pair<Expr, Expr> max_pool2d_with_indices(const Expr& input, const PerAxis& kernel_size,
                                              const MaxPoolOptions& options) {
  return max_pool_of_rank(2, input, kernel_size, options);
}
std::pair<Expr, Expr> max_pool3d_with_indices(const Expr& input, const PerAxis& kernel_size,
                                              const MaxPoolOptions& options) {
  return max_pool_of_rank(3, input, kernel_size, options);
}

Expr avg_pool1d(const Expr& input, const PerAxis& kernel_size, const AvgPoolOptions& options) {
  return avg_pool_of_rank(1, input, kernel_size, options);
}
Expr avg_pool2d(const Expr& input, const PerAxis& kernel_size, const AvgPoolOptions& options) {
  return avg_pool_of_rank(2, input, kernel_size, options);
}
Expr avg_pool3d(const Expr& input, const PerAxis& kernel_size, const AvgPoolOptions& options) {
  return avg_pool_of_rank(3, input, kernel_size, options);
}

}  // namespace warpfuse::nn
