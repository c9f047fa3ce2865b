// Batch and group norms, with all that belongs to a channel folded into one factor and one term.
// With the channels last, each element of a pack has a channel of its own, so every vector that a
// kernel looks up costs as much as the image.
#include <fmt/ranges.h>

#include "gradient/custom.hpp"
#include "math/checks.hpp"
#include "math/promotion.hpp"
#include "support.hpp"
#include "warpfuse/nn.hpp"

namespace warpfuse::nn {
namespace {

/// Sees an image as [batch, groups, channels of a group, pixels], or with the pixels second.
class ChannelNorm {
 public:
  /// With no count of groups, each channel has statistics over the whole batch.
  ChannelNorm(std::string_view operation, const Expr& x, std::optional<std::int64_t> groups,
              bool channels_last)
      : operation_(operation), input_(x), wide_(x) {
    require_rank(operation, x, 2);
    if (!is_float(x.dtype())) fail("{}: needs floats, not {}", operation, name(x.dtype()));
    Shape pixels(x.shape().begin() + 1, x.shape().end());
    channels_ = channels_last ? pixels.back() : pixels.front();
    pixels.erase(channels_last ? pixels.end() - 1 : pixels.begin());
    if (groups && (*groups < 1 || channels_ % *groups != 0))
      fail("{}: {} channels cannot be split into {} groups", operation, channels_, *groups);

    const int pixel_axis = channels_last ? 1 : 3, member_axis = channels_last ? 3 : 2;
    by_channel_ = {1, groups.value_or(channels_), groups ? channels_ / *groups : 1};
    by_channel_.insert(by_channel_.begin() + pixel_axis, 1);
    Shape split = by_channel_;
    split[0] = x.shape()[0];
    split[pixel_axis] = element_count(pixels);
    wide_ = reshape(widened(x), split);
    statistics_axes_ = {groups ? member_axis : 0, pixel_axis};
    channel_axes_ = groups ? std::vector{pixel_axis} : statistics_axes_;
    member_axis_ = member_axis;
  }

  /// Of the values that share their statistics.
  std::int64_t count() const {
    return wide_.shape()[statistics_axes_[0]] * wide_.shape()[statistics_axes_[1]];
  }
  Expr average() const { return mean(wide_, statistics_axes_, true); }
  Expr variance() const { return var(wide_, statistics_axes_, true); }

  Expr by_channel(std::string_view what, const Expr& vector) const {
    if (vector.shape() != Shape{channels_})
      fail("{}: a {} of shape {} does not match {} channels", operation_, what, vector.shape(),
           channels_);
    return reshape(converted(vector, wide_.dtype()), by_channel_);
  }
  Expr by_channel(std::string_view what, const std::optional<Expr>& vector, int otherwise) const {
    return vector ? by_channel(what, *vector) : Expr(otherwise);
  }

  Expr normalized(const Expr& centre, const Expr& scale, const Expr& weight,
                  const Expr& bias) const {
    return like_input(line(centre, weight.is_weak() ? scale : scale * weight, bias));
  }

  /// By the input's own statistics. Its gradient takes one pass for two sums, and one more.
  Expr standardized(const Expr& eps, const Expr& weight, const Expr& bias) const {
    if (input_.size() == 0) return normalized(0, 1, weight, bias);
    const Expr centre = average(), scale = rsqrt(variance() + stop_gradient(eps));
    Exprs operands{input_};
    for (const Expr& learned : {weight, bias}) {
      if (!learned.is_weak()) operands.push_back(learned);
    }
    const auto backward = [&](const Exprs&, const Exprs& cotangents) {
      const Expr flow = reshape(widened(cotangents[0]), wide_.shape());
      const Expr total = sum(flow, channel_axes_, true);
      const Expr along = sum(flow * (wide_ - centre), channel_axes_, true) * scale;
      const Expr factor = scale * weight;
      const auto share = [&](const Expr& sums) {
        return sum(factor * sums, member_axis_, true) / -count();
      };
      Exprs found{reshape(flow * factor + line(centre, share(along) * scale, share(total)),
                          input_.shape())};
      if (!weight.is_weak()) found.push_back(sum(along, 0, true));
      if (!bias.is_weak()) found.push_back(sum(total, 0, true));
      return found;
    };
    const CustomForward forward{{normalized(centre, scale, weight, bias)}, {input_, centre, scale}};
    return with_rule(forward, operands, backward)[0];
  }

 private:
  /// Folding lets the centre cancel late, which costs digits that only a wider type has.
  Expr line(const Expr& centre, const Expr& slope, const Expr& offset) const {
    return is_narrow_float(input_.dtype()) ? wide_ * slope + (offset - centre * slope)
                                           : (wide_ - centre) * slope + offset;
  }
  Expr like_input(const Expr& y) const {
    return converted(reshape(y, input_.shape()), input_.dtype());
  }

  std::string_view operation_;
  Expr input_, wide_;
  std::int64_t channels_ = 0;
  Shape by_channel_;
  std::vector<int> statistics_axes_;
  std::vector<int> channel_axes_;  // those of them along which the channel stays the same
  int member_axis_ = 0;
};

Expr batch_normalized(const ChannelNorm& norm, const std::optional<Expr>& running_mean,
                      const std::optional<Expr>& running_var, const std::optional<Expr>& weight,
                      const std::optional<Expr>& bias, const BatchNormOptions& options) {
  const Expr factor = norm.by_channel("weight", weight, 1), term = norm.by_channel("bias", bias, 0);
  if (options.training) {
    if (norm.count() == 1) fail("batch_norm: training needs more than one value for each channel");
    return norm.standardized(options.eps, factor, term);
  }
  if (!running_mean || !running_var)
    fail("batch_norm: unless it is training, it needs a running mean and a running variance");
  return norm.normalized(norm.by_channel("running mean", *running_mean),
                         rsqrt(norm.by_channel("running variance", *running_var) + options.eps),
                         factor, term);
}

}  // namespace

Expr group_norm(const Expr& input, std::int64_t num_groups, const std::optional<Expr>& weight,
                const std::optional<Expr>& bias, const Expr& eps, bool channels_last) {
  const ChannelNorm norm("group_norm", input, num_groups, channels_last);
  return norm.standardized(eps, norm.by_channel("weight", weight, 1),
                           norm.by_channel("bias", bias, 0));
}

Expr batch_norm(const Expr& input, const std::optional<Expr>& running_mean,
                const std::optional<Expr>& running_var, const std::optional<Expr>& weight,
                const std::optional<Expr>& bias, const BatchNormOptions& options) {
  if (options.training && (running_mean || running_var)) {
    fail(
        "batch_norm: the running statistics cannot be updated in place. Ask for their new values "
        "(`return_running`, or `batch_norm_with_running`), or pass none");
  }
  return batch_normalized({"batch_norm", input, std::nullopt, options.channels_last}, running_mean,
                          running_var, weight, bias, options);
}

std::vector<Expr> batch_norm_with_running(const Expr& input, const Expr& running_mean,
                                          const Expr& running_var,
                                          const std::optional<Expr>& weight,
                                          const std::optional<Expr>& bias,
                                          const BatchNormOptions& options) {
  const ChannelNorm norm("batch_norm", input, std::nullopt, options.channels_last);
  const Expr y = batch_normalized(norm, running_mean, running_var, weight, bias, options);
  if (!options.training || input.size() == 0) return {y, running_mean, running_var};
  const auto updated = [&](std::string_view what, const Expr& running, const Expr& seen) {
    const Expr next =
        (1 - options.momentum) * norm.by_channel(what, running) + options.momentum * seen;
    return stop_gradient(converted(reshape(next, running.shape()), float_type(running.dtype())));
  };
  const auto count = static_cast<double>(norm.count());
  return {y, updated("running mean", running_mean, norm.average()),
          updated("running variance", running_var, norm.variance() * (count / (count - 1)))};
}

}  // namespace warpfuse::nn
