#include "warpfuse/nn.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "graph/node.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"
#include "warpfuse/random.hpp"

namespace warpfuse::nn {
namespace {

/// Sums of the squares of int64 values can pass a float32's range.
Expr with_room_for_squares(const Expr& wide, DType source) {
  return source == int64 ? converted(wide, float64) : wide;
}

Expr as_float(const Expr& x) { return converted(x, float_type(x.dtype())); }

/// `take_along_axis`, but -1 is an error, not the last class.
Expr take_classes(const Expr& logits, const Expr& labels, int axis) {
  Expr taken = take_along_axis(logits, labels, axis);
  const auto* gather = taken.node()->as<kind::Gather>();
  if (gather == nullptr) return taken;  // it is empty
  return Expr(make_node(kind::Gather{gather->axes, OutOfRange::strict}, taken.dtype(),
                        taken.shape(), taken.node()->operands));
}

/// A wide result in the type that its inputs call for.
Expr typed_like(const Expr& result, const Expr& x, const std::optional<Expr>& weight = std::nullopt,
                const std::optional<Expr>& bias = std::nullopt) {
  return converted(result, float_type(result_type({x, weight.value_or(x), bias.value_or(x)})));
}

/// Long integers count from their largest, which changes no softmax and keeps their last digits.
Expr as_logits(std::string_view operation, const Expr& x, const Axes& axis) {
  if (!is_long_integer(x.dtype()) || x.size() == 0) return x;
  return distance_from(max(x, checked_axes(operation, axis, x.ndim()), true), x);
}

/// What the softmax family shares. Subtracting the maximum keeps every exponential within 0..1.
struct Exponentials {
  Expr peak, shifted, terms, total;

  Exponentials(std::string_view operation, const Expr& x, const Axes& axis)
      : Exponentials(widened(x), checked_axes(operation, axis, x.ndim())) {}

 private:
  Exponentials(const Expr& wide, const std::vector<int>& axes)
      : peak(stop_gradient(wide.size() > 0 ? max(wide, axes, true) : sum(wide, axes, true))),
        shifted(wide - peak),
        terms(exp(shifted)),
        total(sum(terms, axes, true)) {}
};

/// The trailing axes that a norm works over.
std::vector<int> norm_axes(std::string_view operation, const Expr& x,
                           const std::optional<Expr>& weight, const std::optional<Expr>& bias) {
  const std::optional<Expr>& given = weight ? weight : bias;
  std::vector<int> axes(given ? std::max(given->ndim(), 1) : 1);
  require_rank(operation, x, static_cast<int>(axes.size()));
  const Shape trailing(x.shape().end() - std::ssize(axes), x.shape().end());
  if (weight) require_broadcast(operation, weight->shape(), trailing);
  if (bias) require_broadcast(operation, bias->shape(), trailing);
  std::iota(axes.begin(), axes.end(), -std::ssize(axes));
  return axes;
}

}  // namespace

Expr relu(const Expr& x) {
  // Unlike `maximum`, this has no slope at zero.
  return is_float(x.dtype()) ? where(widened(x) <= 0, 0, x) : maximum(x, 0);
}

Expr sigmoid(const Expr& x) { return logistic(1, -as_float(x)); }

Expr silu(const Expr& x) { return logistic(x, -as_float(x)); }

Expr gelu(const Expr& x, std::string_view approximate) {
  const Expr y = as_float(x);
  if (approximate == "none") return y * (0.5 + 0.5 * erf(y * std::sqrt(0.5)));
  if (approximate != "tanh") fail("gelu: approximate is 'none' or 'tanh', not '{}'", approximate);
  // (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel in the negative tail.
  const double slope = -2 * std::sqrt(2 / std::numbers::pi);
  return logistic(y, y * (slope + slope * 0.044715 * square(y)));
}

Expr softplus(const Expr& x, const Expr& beta, const Expr& threshold) {
  const Expr wide = widened(x);
  const Expr scaled = wide * beta;
  // The branch that is not taken must not overflow either, or its zero gradient would be NaN.
  const Expr linear = scaled > threshold;
  return typed_like(where(linear, wide, log1p(exp(where(linear, 0, scaled))) / beta), x);
}

Expr softmax(const Expr& x, const Axes& axis) {
  const Exponentials row("softmax", as_logits("softmax", x, axis), axis);
  return typed_like(row.terms * (1 / row.total), x);
}

Expr log_softmax(const Expr& x, const Axes& axis) {
  const Exponentials row("log_softmax", as_logits("log_softmax", x, axis), axis);
  return typed_like(row.shifted - log(row.total), x);
}

Expr logsumexp(const Expr& x, const Axes& axis, bool keepdims) {
  const Exponentials row("logsumexp", x, axis);
  // An infinite peak makes the total NaN, and is itself the answer.
  const Expr result = typed_like(where(isinf(row.peak), row.peak, row.peak + log(row.total)), x);
  return keepdims ? result : squeeze(result, axis);
}

Expr rms_norm(const Expr& x, const std::optional<Expr>& weight, const Expr& eps) {
  const std::vector<int> axes = norm_axes("rms_norm", x, weight, std::nullopt);
  const Expr wide = with_room_for_squares(widened(x), x.dtype());
  const Expr normal = wide * rsqrt(mean(square(wide), axes, true) + eps);
  return typed_like(weight ? normal * *weight : normal, x, weight);
}

Expr layer_norm(const Expr& x, const std::optional<Expr>& weight, const std::optional<Expr>& bias,
                const Expr& eps) {
  const std::vector<int> axes = norm_axes("layer_norm", x, weight, bias);
  const Expr wide = with_room_for_squares(widened_but_for_a_shift(x, axes), x.dtype());
  // The variance is taken around a centre that counts as a constant, and corrected by the mean's
  // distance from that. It comes to the same, but the gradient's two sums then need only one pass.
  const Expr average = mean(wide, axes, true);
  const Expr centre = stop_gradient(average);
  // Where the spread is small beside the mean, the mean's own rounding error shows. The second pass
  // measures that too. Narrow inputs leave float32 enough digits without it.
  const bool narrow = is_narrow_float(x.dtype());
  const Expr offsets = wide - centre;
  const Expr error = narrow ? average - centre : mean(offsets, axes, true);
  const Expr variance = mean(square(offsets), axes, true) - square(error);
  Expr result =
      (narrow ? wide - average : offsets - error) * rsqrt(where(variance < 0, 0, variance) + eps);
  if (narrow && weight && bias) {  // one instruction less is worth 3% there
    result = multiply_add(result, *weight, *bias);
  } else {
    if (weight) result *= *weight;
    if (bias) result += *bias;
  }
  return typed_like(result, x, weight, bias);
}

Expr linear(const Expr& x, const Expr& weight, const std::optional<Expr>& bias) {
  if (x.ndim() == 0 || weight.ndim() == 0 || weight.ndim() > 2 ||
      x.shape().back() != weight.shape().back()) {
    fail("linear: a weight of shape {} cannot take an input of shape {}", weight.shape(),
         x.shape());
  }
  Expr product = matmul(x, weight.ndim() == 2 ? weight.mT() : weight);
  if (!bias) return product;
  require_broadcast("linear", bias->shape(), product.shape());
  return product + autocast(*bias);
}

Expr cross_entropy(const Expr& logits, const Expr& target, std::int64_t ignore_index,
                   std::string_view reduction) {
  constexpr std::string_view operation = "cross_entropy";
  require_reduction(operation, reduction);
  require_rank(operation, logits, 1);
  require_integers(operation, "the target", target);
  const int axis = std::min(logits.ndim() - 1, 1);
  Shape positions = logits.shape();
  positions.erase(positions.begin() + axis);
  if (target.shape() != positions) {
    fail("{}: logits of shape {} need a target of shape {}, not {}", operation, logits.shape(),
         positions, target.shape());
  }

  const Expr label = expand_dims(converted(target, int64), axis);
  const Expr counts = label != ignore_index;
  const Expr scores = as_logits(operation, logits, axis);
  const Exponentials row(operation, scores, axis);
  const Expr picked = widened(take_classes(scores, where(counts, label, 0), axis));
  const Expr losses = squeeze(where(counts, log(row.total) - (picked - row.peak), 0), axis);

  const Expr loss = reduction == "none"  ? losses
                    : reduction == "sum" ? sum(losses)
                                         : sum(losses) / sum(target != ignore_index);
  return autocast_type() ? loss : typed_like(loss, logits);
}

Expr dropout(const Expr& x, const Expr& p, bool training, const std::optional<Expr>& seed,
             const std::optional<Expr>& counter) {
  const std::optional<double> known = known_double(p);
  const Expr share = checked_share("dropout: p", p);
  require_broadcast("dropout", p.shape(), x.shape());
  if (!training || known == 0) return as_float(x);
  const Expr drawn = random::uniform(x.shape(), float32, seed, counter);
  const Expr keep = known ? drawn >= share : ~(drawn < share);  // a share of NaN must show
  // It is finite even where all is dropped, since the gradient multiplies zeros by it.
  const Expr gain = 1.0 / maximum(1 - share, 0x1p-64);
  return typed_like(where(keep, widened(x) * gain, 0), x);
}

Expr rope(const Expr& x, const std::optional<Expr>& positions, const Expr& base, bool interleaved) {
  require_rank("rope", x, positions ? 1 : 2);
  const std::int64_t pairs = x.shape().back() / 2;
  if (x.shape().back() % 2 != 0) fail("rope: the last axis of the shape {} is odd", x.shape());
  Shape shape(x.shape().begin(), x.shape().end() - 1);
  const Expr position = positions ? *positions : arange(shape.back());
  require_broadcast("rope", position.shape(), shape);

  // The last axis is split in two: one that picks the pair, and one that picks its member.
  const int member_axis = interleaved ? -1 : -2;
  const int pair_axis = interleaved ? -2 : -1;
  shape.insert(shape.end(), {interleaved ? pairs : 2, interleaved ? 2 : pairs});
  const Expr wide = reshape(widened(x), shape);
  const DType dtype = wide.dtype();
  // The whole table of angles has one shape, so it takes one kernel at most.
  const auto table = broadcast_arrays(
      {converted(position, dtype)(ellipsis, newaxis), converted(arange(pairs), dtype) / -pairs});
  const Expr angle = expand_dims(table[0] * pow(base, table[1]), member_axis);
  const Expr sign = expand_dims(converted(arange(-1, 2, 2), dtype), pair_axis);
  const Expr turned = wide * cos(angle) + flip(wide, member_axis) * sign * sin(angle);
  return typed_like(reshape(turned, x.shape()), x);
}

}  // namespace warpfuse::nn
