// The numerical behaviour of reductions and products.
#include "support/values.hpp"

namespace warpfuse::test {
namespace {

TEST(EmptyAxes, GiveTheIdentityOrAnError) {
  const Expr x = zeros({2, 0});
  EXPECT_EQ(text(stack({sum(x, 1), prod(x, 1), all(x, 1), any(x, 1), mean(x, 1), var(x, 1)}, 1)[0]),
            "0 1 1 0 nan nan");
  EXPECT_EQ(max(x, 0).shape(), Shape{0});
  for (const auto extremum : {max, min, argmax, argmin}) {
    EXPECT_ERROR(extremum(x, 1, false), "the shape [2, 0] has no elements");
  }
}

using Reductions = BackendTest;
WARPFUSE_ON_KERNELS(Reductions);
using KnownReductions = BackendTest;
WARPFUSE_ON_EVERY_BACKEND(KnownReductions);

TEST_P(Reductions, EmptyArraysRun) {
  const auto rows = [](Expr x) { return std::tuple(sum(x, 1), nn::softmax(x), nn::logsumexp(x)); };
  const auto results = check(rows, random({3, 0}));
  EXPECT_EQ(text(results[0]), "0 0 0");
  EXPECT_EQ(text(results[2]), "-inf -inf -inf");
  EXPECT_EQ(check(rows, random({0, 3}))[1].shape(), (Shape{0, 3}));
}

TEST_P(KnownReductions, NarrowFloatsAreSummedInFloat32) {
  const auto ones = [&](std::int64_t count, DType dtype) {
    return tensor(std::vector(count, 1.0), {count}, dtype);
  };
  const auto total = jit([](Expr x) { return sum(x); });
  const auto average = jit([](Expr x) { return mean(x); });
  EXPECT_EQ(text(total(ones(20'000, float16))), "20000");
  EXPECT_EQ(text(total(ones(448, float8_e4m3fn))), "448");
  EXPECT_EQ(text(average(ones(70'000, bfloat16))), "1");
  EXPECT_EQ(text(average(ones(700'000, float16))), "1");  // though the sum is past float16's range
}

TEST_P(KnownReductions, NaNWinsAndTheFirstOfEqualsWins) {
  const auto extrema =
      jit([](Expr x) { return std::tuple(max(x, 1), argmax(x, 1), min(x, 1), argmin(x, 1)); });
  for (const std::int64_t width : {4, 33, 5000}) {
    std::vector<double> rows(3 * width, 2);
    std::ranges::copy(std::array{3.0, nan, 1.0, 5.0}, rows.begin());
    rows[width - 1] = width > 4 ? nan : 5;
    rows[width + 2] = rows[2 * width - 1] = 7;
    std::fill_n(rows.begin() + 2 * width, width, -inf);
    const auto [top, top_at, bottom, bottom_at] = extrema(tensor(rows, {3, width}));
    EXPECT_EQ(text(top), "nan 7 -inf") << width;
    EXPECT_EQ(text(top_at), "1 2 0") << width;
    EXPECT_EQ(text(bottom), "nan 2 -inf") << width;
    EXPECT_EQ(text(bottom_at), "1 0 0") << width;
  }
}

TEST_P(Reductions, EveryType) {
  const auto each = [](Expr x) {
    return std::tuple(sum(x, 1), max(x, 1), min(x, 1), argmax(x, 1), all(x, 1),
                      prod(sign(x + 0), 1));
  };
  for (const DType dtype : all_dtypes) check(each, random({5, 7}, dtype));
}

TEST_P(KnownReductions, AComputedMaximumIsFoundAgain) {
  const auto found = jit([](Expr a, Expr b) {
    const Expr x = a * b + 0.3;
    return std::tuple(any(x == max(x)), max(x - max(x)));
  });
  const auto [any_equal, gap] = found(random({300, 1000}, bfloat16), random({1000}, bfloat16));
  EXPECT_EQ(text(any_equal), "1");
  EXPECT_EQ(text(gap), "0");
}

TEST_P(Reductions, VarianceDoesNotCancel) {
  check([](Expr x) { return var(x, -1); }, uniform({4, 16}, float32, 1448.9, 1450.7));
}

TEST_P(Reductions, ProductsMatchTheirDefinition) {
  const auto both = [](Expr a, Expr b) {
    return std::tuple(einsum("bmk,bnk->bmn", {a, b}),
                      sum(expand_dims(a, 2) * expand_dims(b, 1), -1));
  };
  const auto results = check(both, random({2, 131, 19}), random({2, 7, 19}));
  EXPECT_TRUE(all_close(results[0], results[1]));
}

}  // namespace
}  // namespace warpfuse::test
