// The compositions in `nn`, and random numbers.
#include <numbers>

#include "support/values.hpp"

namespace warpfuse::test {
namespace {

void expect_near(const Expr& actual, const Expr& expected) {
  EXPECT_EQ(actual.shape(), expected.shape());
  EXPECT_THAT(values(actual), testing::Pointwise(testing::DoubleNear(1e-12), values(expected)));
}

Expr sample(const Shape& shape, int seed = 1) { return random::normal(shape, float64, seed); }

TEST(Definitions, Activations) {
  const Expr x = sample({50}) * 3;
  expect_near(nn::sigmoid(x), (1 + tanh(x / 2)) / 2);
  expect_near(nn::silu(x), x * nn::sigmoid(x));
  expect_near(nn::gelu(x), x * (1 + erf(x / std::sqrt(2))) / 2);
  expect_near(nn::gelu(x, "tanh"),
              x * (1 + tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * pow(x, 3)))) / 2);
  expect_near(nn::softplus(x, 2, 50), logaddexp(2 * x, 0) / 2);
  const Expr far = asarray({-1e4, 1e4});
  EXPECT_EQ(
      text(concat({nn::relu(far), nn::sigmoid(far), nn::softplus(far), nn::gelu(far, "tanh")})),
      "0 10000 0 1 0 10000 -0 10000");
}

TEST(Definitions, Convolution) {
  const Expr x = sample({2, 4, 5}), weight = sample({3, 2, 1, 2}, 2);
  const Expr padded = pad(x, {{0, 0}, {0, 0}, {0, 1}});
  const auto tap = [&](int j) {
    return einsum("chw,oc->ohw", {padded(ellipsis, Slice{j, j + 5}), weight(ellipsis, 0, j)});
  };
  const Expr same = tap(0) + tap(1);
  expect_near(nn::conv2d(x, weight, {}, {.padding = "same"}), same);
  expect_near(nn::conv2d(x, weight, {}, {.stride = {2, 1}, .padding = {0, 0}}),
              same(ellipsis, Slice{.step = 2}, Slice{0, 4}));
}

TEST(Definitions, SoftmaxAndNorms) {
  const Expr x = sample({3, 4, 5});
  const Expr weight = sample({4, 5}, 2);
  const Expr total = sum(exp(x), 1, true);
  expect_near(nn::softmax(x, 1), exp(x) / total);
  expect_near(nn::log_softmax(x, 1), x - log(total));
  expect_near(nn::logsumexp(x, 1), squeeze(log(total), 1));
  expect_near(nn::rms_norm(x, weight[0]), x / sqrt(mean(x * x, 2, true) + 1e-6) * weight[0]);
  expect_near(nn::layer_norm(x, weight, weight),
              (x - mean(x, {1, 2}, true)) / sqrt(var(x, {1, 2}, true) + 1e-5) * weight + weight);
  expect_near(nn::linear(x, weight, 1), einsum("abi,oi", {x, weight}) + 1);
  EXPECT_ERROR(nn::rms_norm(x, ones({4})), "rms_norm: the shape [4] does not broadcast to [5]");
}

TEST(Definitions, PoolsAndImageNorms) {
  const Expr x = sample({2, 4, 4, 6});
  expect_near(nn::max_pool2d(x, {2, 3}), max(reshape(x, {2, 4, 2, 2, 2, 3}), {3, 5}));
  expect_near(nn::avg_pool2d(x, {1, 6}, {.stride = {2, 1}}),
              mean(x(ellipsis, Slice{.step = 2}, Slice{}), -1, true));
  expect_near(nn::group_norm(x, 2), reshape(nn::layer_norm(reshape(x, {4, -1})), x.shape()));
  expect_near(nn::batch_norm(x, {}, {}, {}, {}, {.training = true, .channels_last = true}),
              (x - mean(x, {0, 1, 2})) / sqrt(var(x, {0, 1, 2}) + 1e-5));
}

TEST(Definitions, CrossEntropy) {
  const Expr logits = sample({3, 5});
  const Expr target = asarray({4, -100, 0});
  const Expr surprise = -nn::log_softmax(logits);
  const Expr losses = stack({surprise(0, 4), 0, surprise(2, 0)});
  expect_near(nn::cross_entropy(logits, target, -100, "none"), losses);
  expect_near(nn::cross_entropy(logits, target), sum(losses) / 2);
  expect_near(nn::cross_entropy(logits[0], 4), losses[0]);
  expect_near(nn::cross_entropy(logits.T()[newaxis], target[newaxis], -100, "sum"), sum(losses));
  EXPECT_EQ(text(nn::cross_entropy(logits, full({3}, 2), 2, "sum")), "[] 0");
  EXPECT_ERROR(nn::cross_entropy(logits, arange(5)), "need a target of shape [3], not [5]");
}

TEST(Definitions, Rope) {
  const Expr x = sample({2, 3, 4});
  const Expr angle = counting({3, 1}, float64) * asarray({1, 0.1}, float64);
  const Expr a = x(ellipsis, Slice{0, 2});
  const Expr b = x(ellipsis, Slice{2, 4});
  const std::vector turned = {a * cos(angle) - b * sin(angle), b * cos(angle) + a * sin(angle)};
  const auto interleave = [&](const std::vector<Expr>& halves) {
    return reshape(stack(halves, -1), x.shape());
  };
  expect_near(nn::rope(x, std::nullopt, 100), concat(turned, -1));
  expect_near(nn::rope(interleave({a, b}), arange(3), 100, true), interleave(turned));
}

TEST(Definitions, EachRowOperatorIsOneKernel) {
  const std::vector rows = {spec({4096, 4096}, bfloat16), spec({4096}, bfloat16),
                            spec({4096}, int64)};
  const auto plan = [&](auto function) { return families(on_vectors<3>(function), rows); };
  EXPECT_EQ(plan([](Expr x, Expr, Expr) { return nn::softmax(x); }), "reduce");
  EXPECT_EQ(plan([](Expr x, Expr, Expr) { return nn::logsumexp(x); }), "reduce");
  EXPECT_EQ(plan([](Expr x, Expr w, Expr) { return nn::rms_norm(x, w); }), "reduce");
  EXPECT_EQ(plan([](Expr x, Expr w, Expr) { return nn::layer_norm(x, w, w); }), "reduce");
  EXPECT_EQ(plan([](Expr x, Expr, Expr t) { return nn::cross_entropy(x, t, -100, "none"); }),
            "reduce");
}

TEST(Distributions, HaveTheirMoments) {
  const auto moment = [](const Expr& x) { return values(mean(astype(x, float64)))[0]; };
  for (const DType dtype : {float16, float32, float64}) {
    const Expr u = random::uniform({100'000}, dtype, 3);
    const Expr n = random::normal({100'000}, dtype, 3);
    EXPECT_NEAR(moment(u), 0.5, 0.005);
    EXPECT_NEAR(moment(u * roll(u, 1)), 0.25, 0.005);
    EXPECT_NEAR(moment(n), 0, 0.015);
    EXPECT_NEAR(moment(n * n), 1, 0.02);
    EXPECT_NEAR(moment(pow(n, 4)), 3, 0.15);
  }
  for (const DType dtype : {float8_e5m2, bfloat16}) {
    EXPECT_EQ(values(max(random::uniform({10'000}, dtype, 3)))[0], 1 - finfo(dtype).eps / 2);
  }
}

using Networks = BackendTest;
WARPFUSE_ON_KERNELS(Networks);
using TargetsAndSeeds = BackendTest;
WARPFUSE_ON_EVERY_BACKEND(TargetsAndSeeds);

TEST_P(Networks, MaskedSoftmaxGivesExactZeros) {
  const auto rows = [](Expr x) { return std::tuple(nn::softmax(x), nn::logsumexp(x)); };
  for (const auto& [width, dtype] :
       {std::pair(33, float32), {5000, bfloat16}, {140'000, float16}}) {
    std::vector<double> logits(3 * width, -inf);
    logits[width / 2] = logits[width - 1] = -60'000;  // the second row stays all -inf
    logits[2 * width] = inf;
    const auto results = check(rows, tensor(logits, {3, width}, dtype));
    const std::vector<double> first = results[0].view({width}).to_vector();
    EXPECT_EQ(std::ranges::count(first, 0.0), width - 2);
    EXPECT_EQ(first.back(), 0.5);
    EXPECT_EQ(text(results[1].view({2}, {}, 1)), "-inf inf");
  }
}

TEST_P(Networks, LayerNormOfValuesFarFromZero) {
  const auto norm = [](Expr x) { return nn::layer_norm(x); };
  for (const std::int64_t width : {16, 3001})
    check(norm, uniform({3, width}, float32, 1448.9, 1450.7));
}

TEST_P(Networks, SquaresPastFloat16sRange) {
  const auto norms = [](Expr x, Expr w) {
    return std::tuple(nn::rms_norm(x, w), nn::layer_norm(x, w, w));
  };
  check(norms, uniform({3, 768}, float16, -60'000, 60'000), random({768}, float16));
}

TEST_P(Networks, Activations) {
  const auto each = [](Expr x) {
    return std::tuple(nn::sigmoid(x), nn::silu(x), nn::gelu(x), nn::gelu(x, "tanh"),
                      nn::softplus(x));
  };
  for (const DType dtype : {bfloat16, float32}) check(each, uniform({1024}, dtype, -30, 30));
}

TEST_P(TargetsAndSeeds, ATargetOutsideTheClassesIsNamed) {
  const auto loss = jit([](Expr logits, Expr target) { return nn::cross_entropy(logits, target); });
  for (const double bad : {5, -1}) {
    EXPECT_ERROR((loss(random({2, 5}), tensor({0, bad}, {2}, int64)), synchronize()),
                 fmt::format("index {} is out of range for an axis of length 5", bad));
  }
}

TEST_P(Networks, CrossEntropyAndRope) {
  const auto loss = [](Expr logits, Expr target) { return nn::cross_entropy(logits, target, 3); };
  check(loss, random({40, 1003}, bfloat16), uniform({40}, int64, 0, 8));
  const auto turn = [](Expr x, Expr at) {
    return std::tuple(nn::rope(x, at), nn::rope(x, at, 500.0, true));
  };
  check(turn, random({2, 9, 6}), uniform({9}, int32, 0, 16));
}

TEST_P(TargetsAndSeeds, SeededNumbersAreTheSameEverywhere) {
  const auto draw = [](Expr seed) {
    return std::vector{random::uniform({3, 67}, float32, seed, -2),
                       random::uniform({3, 67}, float64, seed, 1LL << 40)};
  };
  const std::int64_t seed = (5LL << 40) + 7;
  const std::vector<Tensor> results = jit(draw)(tensor({1.0 * seed}, {}, int64));
  for (std::size_t i = 0; i < results.size(); ++i)
    EXPECT_EQ(results[i].to_vector(), values(draw(seed)[i]));
}

TEST_P(TargetsAndSeeds, DropoutDrawsANewMaskEachTime) {
  const auto drop =
      jit([](Expr x, Expr p) { return std::tuple(nn::dropout(x, p), nn::dropout(x, p)); });
  const Tensor x = tensor(std::vector(10'000, 3.0), {10'000});
  seed(11);
  const auto [first, second] = drop(x, 0.25);
  EXPECT_THAT(first.to_vector(), testing::Each(testing::AnyOf(0, 4)));
  EXPECT_NEAR(std::ranges::count(first.to_vector(), 0), 2500, 200);
  EXPECT_FALSE(same_bits(first, second));
  EXPECT_FALSE(same_bits(first, std::get<0>(drop(x, 0.25))));
  EXPECT_THAT(std::get<0>(drop(x, 1.0)).to_vector(), testing::Each(0));
  seed(11);
  EXPECT_TRUE(same_bits(first, std::get<0>(drop(x, 0.25))));
}

}  // namespace
}  // namespace warpfuse::test
