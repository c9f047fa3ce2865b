// Neural-network functions, as in torch.nn.functional. Each is a short composition of array math,
// so a variant written by hand runs exactly as fast.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>

#include "warpfuse/math.hpp"

namespace warpfuse::nn {

Expr relu(const Expr& x);
Expr sigmoid(const Expr& x);
Expr silu(const Expr& x);
/// `approximate` is "none" or "tanh".
Expr gelu(const Expr& x, std::string_view approximate = "none");
/// log(1 + exp(beta x)) / beta, or x where beta x is above `threshold`.
Expr softplus(const Expr& x, const Expr& beta = 1, const Expr& threshold = 20);

Expr softmax(const Expr& x, const Axes& axis = -1);
Expr log_softmax(const Expr& x, const Axes& axis = -1);
Expr logsumexp(const Expr& x, const Axes& axis = -1, bool keepdims = false);

/// The norms work over as many trailing axes as `weight` has, or else over the last.
Expr rms_norm(const Expr& x, const std::optional<Expr>& weight = std::nullopt,
              const Expr& eps = 1e-6);
Expr layer_norm(const Expr& x, const std::optional<Expr>& weight = std::nullopt,
                const std::optional<Expr>& bias = std::nullopt, const Expr& eps = 1e-5);

/// `x @ weight.mT + bias`.
Expr linear(const Expr& x, const Expr& weight, const std::optional<Expr>& bias = std::nullopt);

/// A number for each axis of an image, or one for all.
struct PerAxis {
  Shape values;

  PerAxis(std::int64_t all) : values{all} {}
  PerAxis(std::int64_t down, std::int64_t across) : values{down, across} {}
  PerAxis(std::int64_t deep, std::int64_t down, std::int64_t across) : values{deep, down, across} {}
  explicit PerAxis(Shape each) : values(std::move(each)) {}
};
using HeightWidth = PerAxis;

/// How many zeros go on each side of an image, or else "same" or "valid".
struct ConvPadding : PerAxis {
  std::optional<std::string_view> name;

  using PerAxis::PerAxis;
  template <std::convertible_to<std::string_view> Text>
  ConvPadding(const Text& text) : PerAxis(0), name(text) {}
};

struct ConvOptions {
  PerAxis stride = 1;
  ConvPadding padding = 0;
  PerAxis dilation = 1;
  std::int64_t groups = 1;
  /// The input and the result are then [batch, pixels..., channels]. The weight is unchanged.
  bool channels_last = false;
  /// Where patches are stored, the pixels whose patches exist at once. By default, as many as take
  /// 256 MiB with their results.
  std::optional<std::int64_t> chunk_size = std::nullopt;
};
using Conv2dOptions = ConvOptions;

/// `input` is [batch, channels, pixels...], with or without the batch, and `weight` is
/// [outputs, channels / groups, taps...]. Neither it nor its gradient holds all the patches.
Expr conv1d(const Expr& input, const Expr& weight, const std::optional<Expr>& bias = std::nullopt,
            const ConvOptions& options = {});
Expr conv2d(const Expr& input, const Expr& weight, const std::optional<Expr>& bias = std::nullopt,
            const ConvOptions& options = {});
Expr conv3d(const Expr& input, const Expr& weight, const std::optional<Expr>& bias = std::nullopt,
            const ConvOptions& options = {});

struct ConvTransposeOptions {
  PerAxis stride = 1;
  PerAxis padding = 0;
  /// More pixels at the end of the result: fewer than the stride, or than the dilation.
  PerAxis output_padding = 0;
  std::int64_t groups = 1;
  PerAxis dilation = 1;
  bool channels_last = false;
  std::optional<std::int64_t> chunk_size = std::nullopt;
};

/// The gradient of a convolution's input. `weight` is [channels, outputs / groups, taps...].
Expr conv_transpose1d(const Expr& input, const Expr& weight,
                      const std::optional<Expr>& bias = std::nullopt,
                      const ConvTransposeOptions& options = {});
Expr conv_transpose2d(const Expr& input, const Expr& weight,
                      const std::optional<Expr>& bias = std::nullopt,
                      const ConvTransposeOptions& options = {});
Expr conv_transpose3d(const Expr& input, const Expr& weight,
                      const std::optional<Expr>& bias = std::nullopt,
                      const ConvTransposeOptions& options = {});

/// `logits` is [classes] or [batch, classes, ...], and `target` holds a class for each of the other
/// positions. `reduction` is "mean" (over the targets not ignored), "sum" or "none".
Expr cross_entropy(const Expr& logits, const Expr& target, std::int64_t ignore_index = -100,
                   std::string_view reduction = "mean");

struct LinearCrossEntropyOptions {
  /// Changes the float32 logits, [tokens, classes], of some tokens at a time: a soft cap or a bias.
  std::function<Expr(Expr)> logits = {};
  std::int64_t ignore_index = -100;
  std::string_view reduction = "mean";
  /// The tokens whose logits exist at once. By default, as many as make 2^28 logits.
  std::optional<std::int64_t> chunk_size = std::nullopt;
};

/// `cross_entropy(x @ weight.mT, target)` in float32, for `x` of [..., width] and `target` of
/// [...]. Neither it nor its gradient holds the logits of all the tokens.
Expr linear_cross_entropy(const Expr& x, const Expr& weight, const Expr& target,
                          const LinearCrossEntropyOptions& options = {});

/// The same, and the log-sum-exp of each token's logits, as a z-loss needs.
std::pair<Expr, Expr> linear_cross_entropy_with_lse(const Expr& x, const Expr& weight,
                                                    const Expr& target,
                                                    const LinearCrossEntropyOptions& options = {});

/// A matrix for each expert, [experts, outputs, inputs]: floats, or what `quantize` gives.
struct ExpertWeights {
  Expr values;
  std::optional<Expr> scales;

  ExpertWeights(Expr floats) : values(std::move(floats)) {}
  ExpertWeights(const std::pair<Expr, Expr>& quantized)
      : values(quantized.first), scales(quantized.second) {}
};

struct MoeOptions {
  /// Whether the probabilities of a token's experts are scaled to sum to 1.
  bool normalize = true;
  std::function<Expr(Expr)> activation = silu;
};

/// A mixture of experts, for `x` of [..., width] and `router_logits` of [..., experts]. Each token
/// gets `down(activation(gate(x)) * up(x))` from its `top_k` likeliest experts, weighted by their
/// probabilities. Ties go to the lowest expert.
Expr moe(const Expr& x, const Expr& router_logits, const ExpertWeights& gate,
         const ExpertWeights& up, const ExpertWeights& down, std::int64_t top_k,
         const MoeOptions& options = {});

/// Zeroes each element with probability `p`, and scales the rest by 1 / (1 - p). With no seed, each
/// run draws a new mask.
Expr dropout(const Expr& x, const Expr& p = 0.5, bool training = true,
             const std::optional<Expr>& seed = std::nullopt,
             const std::optional<Expr>& counter = std::nullopt);

/// Rotary position embedding of the last axis. `positions` broadcasts against the other axes, and
/// by default counts along the one before the last. Pair i turns by position * base^(-2i / dim); it
/// is elements (i, i + dim / 2), or (2i, 2i + 1) if `interleaved`.
Expr rope(const Expr& x, const std::optional<Expr>& positions = std::nullopt,
          const Expr& base = 10000.0, bool interleaved = false);

/// Of `input`, which is [batch, channels, pixels...], with or without the batch.
struct MaxPoolOptions {
  PerAxis stride = PerAxis(Shape{});  // by default, the kernel's size
  PerAxis padding = 0;
  PerAxis dilation = 1;
  /// A last window may then reach past the end.
  bool ceil_mode = false;
  bool channels_last = false;
};

/// The gradient goes to the first of equal values, or to the last NaN.
Expr max_pool1d(const Expr& input, const PerAxis& kernel_size, const MaxPoolOptions& options = {});
Expr max_pool2d(const Expr& input, const PerAxis& kernel_size, const MaxPoolOptions& options = {});
Expr max_pool3d(const Expr& input, const PerAxis& kernel_size, const MaxPoolOptions& options = {});

/// The same, and the row-major position of each maximum among the pixels of its image.
std::pair<Expr, Expr> max_pool1d_with_indices(const Expr& input, const PerAxis& kernel_size,
                                              const MaxPoolOptions& options = {});
std::pair<Expr, Expr> max_pool2d_with_indices(const Expr& input, const PerAxis& kernel_size,
                                              const MaxPoolOptions& options = {});
std::pair<Expr, Expr> max_pool3d_with_indices(const Expr& input, const PerAxis& kernel_size,
                                              const MaxPoolOptions& options = {});

struct AvgPoolOptions {
  PerAxis stride = PerAxis(Shape{});
  PerAxis padding = 0;
  bool ceil_mode = false;
  bool count_include_pad = true;
  std::optional<std::int64_t> divisor_override = std::nullopt;
  bool channels_last = false;
};

Expr avg_pool1d(const Expr& input, const PerAxis& kernel_size, const AvgPoolOptions& options = {});
Expr avg_pool2d(const Expr& input, const PerAxis& kernel_size, const AvgPoolOptions& options = {});
Expr avg_pool3d(const Expr& input, const PerAxis& kernel_size, const AvgPoolOptions& options = {});

/// `input` is [batch, channels, ...], or else [batch, ..., channels]. The result has its type.
Expr group_norm(const Expr& input, std::int64_t num_groups,
                const std::optional<Expr>& weight = std::nullopt,
                const std::optional<Expr>& bias = std::nullopt, const Expr& eps = 1e-5,
                bool channels_last = false);

struct BatchNormOptions {
  /// It then takes the batch's own statistics.
  bool training = false;
  Expr momentum = 0.1;
  Expr eps = 1e-5;
  bool channels_last = false;
};

/// In training it takes no running statistics, since it could not update them.
Expr batch_norm(const Expr& input, const std::optional<Expr>& running_mean,
                const std::optional<Expr>& running_var,
                const std::optional<Expr>& weight = std::nullopt,
                const std::optional<Expr>& bias = std::nullopt,
                const BatchNormOptions& options = {});
/// The same, and the next running mean and running variance.
std::vector<Expr> batch_norm_with_running(const Expr& input, const Expr& running_mean,
                                          const Expr& running_var,
                                          const std::optional<Expr>& weight = std::nullopt,
                                          const std::optional<Expr>& bias = std::nullopt,
                                          const BatchNormOptions& options = {});

}  // namespace warpfuse::nn
