// The reduce skeleton, with every size of team and along every kind of axis.
#include "support/harness.hpp"

namespace warpfuse::test {
namespace {

using Rows = BackendTest;
WARPFUSE_ON_KERNELS(Rows);
using RowTerms = BackendTest;
WARPFUSE_ON_EVERY_BACKEND(RowTerms);

/// The usual absolute tolerance would pass any softmax of a wide row.
constexpr Tolerance relative_bfloat16{.relative = 0x1p-7};

TEST_P(Rows, SoftmaxAtEveryWidth) {
  for (const std::int64_t width :
       {2, 7, 8, 33, 64, 250, 1024, 4099, 8192, 20'000, 50'257, 131'072, 1'000'003}) {
    SCOPED_TRACE(width);
    check(
        relative_bfloat16, [](Expr x) { return nn::softmax(x); },
        random({width < 5000      ? 37
                : width < 100'000 ? 3
                                  : 1,
                width},
               bfloat16));
  }
}

TEST_P(Rows, ThreePassesOverTwoKeptArrays) {
  const auto norm = [](Expr x, Expr residual, Expr weight) {
    const Expr h = x + residual;
    return std::tuple(h, nn::layer_norm(h, weight), mean(h, -1));
  };
  for (const std::int64_t width : {48, 768, 3001, 30'000}) {
    SCOPED_TRACE(width);
    check(norm, random({5, width}), random({5, width}), random({width}));
  }
}

TEST_P(Rows, AClusterReusesItsBuffers) {
  const auto settle = [](Expr x) {
    for (int i = 0; i < 3; ++i) x -= 0.5 * max(x, -1, true);
    return x;
  };
  check(settle, random({2, 40'000}));
}

TEST_P(Rows, GatheredThenPickedFrom) {
  const auto lookup = [](Expr table, Expr ids) {
    const Expr rows = table[ids];
    const Expr best = argmax(rows, 1, true);
    return std::tuple(nn::rms_norm(rows), take_along_axis(rows, best));
  };
  check(lookup, random({20, 136}), uniform({33}, int64, 0, 20));
}

TEST_P(Rows, AKeptLoadGuardsAnother) {
  const auto centred = [](Expr x, Expr a) {
    const Expr j = concat({a, a}, 1);
    const Expr y = expand_dims(x)(j, expand_dims(arange(4), 1), arange(64)) + j;
    return y - max(y, 1, true);
  };
  check(centred, random({4, 64}), uniform({4, 32}, int32, -1, 1));
}

TEST_P(RowTerms, SumTheTermsAsTheyAreReturned) {
  const auto terms = jit([](Expr x) {
    const Expr weights = exp(x - max(x, -1, true));
    return std::tuple(weights, sum(weights, -1));
  });
  std::vector<double> values(4096, -7);  // each too small for FP8, but not all together
  values[0] = 0;
  EXPECT_EQ(std::get<1>(terms(tensor(values, {4096}, float8_e4m3fn))).to_vector()[0], 1);
}

TEST_P(Rows, OfDistancesInSpace) {
  check([](Expr a, Expr b) { return min(sum(square(expand_dims(a, 1) - b), -1), 1); },
        random({9, 3}), random({70, 3}));
}

TEST_P(Rows, WholeArraysFromOneBlockToMany) {
  const auto statistics = [](Expr x) { return std::tuple(sum(x), argmin(x), x * 2); };
  for (const std::int64_t length : {1000, 40'001, 700'001}) {
    SCOPED_TRACE(length);
    check(statistics, uniform({length}, float32, 0, 1));
  }
}

TEST_P(Rows, OnBothSidesOfAKeptAxis) {
  const auto batch_norm = [](Expr x) {
    const Axes others{0, 2, 3};
    return (x - mean(x, others, true)) * rsqrt(var(x, others, true));
  };
  check(batch_norm, random({6, 5, 7, 9}));
  check(batch_norm, random({6, 5, 7, 9}, float32, {.strides = {315, 1, 45, 5}}));
}

using Columns = BackendTest;
WARPFUSE_ON_KERNELS(Columns);

TEST_P(Columns, SumsAndPositions) {
  const auto statistics = [](Expr x) { return std::tuple(sum(x, 0), argmax(x, 0)); };
  for (const Shape& shape :
       {Shape{2, 4096}, {300, 512}, {9000, 32}, {40'000, 3}, {700, 131}, {3000, 257}}) {
    SCOPED_TRACE(testing::PrintToString(shape));
    check(statistics, uniform(shape, float32, 0, 1));
  }
}

TEST_P(Columns, WithTheWidestTotals) {
  const auto moments = [](Expr x) {
    std::vector<Expr> sums;
    for (Expr power = x; sums.size() < 8; power = power * x) sums.push_back(sum(power, 0));
    return sums;
  };
  check(moments, uniform({600, 136}, float32, 0, 1));
  check(moments, uniform({600, 136}, float64, 0, 1));
}

TEST_P(Columns, SoftmaxOverAMiddleAxis) {
  for (const Shape& shape : {Shape{3, 5, 64}, {2, 300, 72}, {2, 3000, 32}, {2, 100, 35}}) {
    SCOPED_TRACE(testing::PrintToString(shape));
    check(relative_bfloat16, [](Expr x) { return nn::softmax(x, 1); }, random(shape, bfloat16));
  }
}

TEST_P(Columns, ThenRowsOfTheResult) {
  const auto balance = [](Expr x) {
    const Expr scaled = x / sum(x, 0, true);
    return scaled / sum(scaled, 1, true);
  };
  check(balance, uniform({70, 96}, float64, 1, 2));
}

}  // namespace
}  // namespace warpfuse::test
