// Every scalar operation, on every type's edge values.
#include "graph/narrow_float.hpp"
#include "support/values.hpp"

namespace warpfuse::test {
namespace {

TEST(Scalars, IntegersWrapAndNeverTrap) {
  const Expr x = asarray({INT32_MIN, -7, 0, 7}, int32);
  EXPECT_EQ(text(floor_divide(x, -1)), "-2147483648 7 0 -7");
  EXPECT_EQ(text(floor_divide(x, 0) | x % 0), "0 0 0 0");
  EXPECT_EQ(text(abs(x)), "-2147483648 7 0 7");
  EXPECT_EQ(text(x >> 32), "-1 -1 0 0");
  EXPECT_EQ(text((x << 32) | (x << -1)), "0 0 0 0");
  EXPECT_EQ(text(pow(asarray({3, -1, 2}, int8), asarray({5, -3, -1}, int8))), "-13 -1 0");
  EXPECT_EQ(text(~asarray({true, false})), "0 1");
  EXPECT_EQ(text(clip(asarray({0, 200}, uint8), -5, 100)), "0 100");
}

TEST(Scalars, FloatsFollowNumPy) {
  const Expr x = asarray({-inf, -2.5, -0.0, 0.5, nan});
  EXPECT_EQ(text(round(x)), "-inf -2 -0 0 nan");
  EXPECT_EQ(text(sign(x)), "-1 -1 0 1 nan");
  EXPECT_EQ(text(maximum(x, 0)), "0 0 0 0.5 nan");
  EXPECT_EQ(text(x % 2), "nan 1.5 0 0.5 nan");
  EXPECT_EQ(text(floor_divide(x, 2)), "nan -2 -0 0 nan");
  EXPECT_EQ(text(logaddexp(x, -inf)), "-inf -2.5 0 0.5 nan");
  EXPECT_EQ(text(floor_divide(ones({1}, float64), 0.1)), "9");
}

TEST(Scalars, NextAfterStepsOnceInNarrowTypes) {
  for (const DType dtype : {float8_e4m3fn, float8_e5m2, float16, bfloat16}) {
    const int largest = encode_narrow(dtype, finfo(dtype).max);
    const auto step = jit([](Expr x) { return std::tuple(nextafter(x, inf), nextafter(-x, 0)); });
    std::vector<float> all(largest + 1);
    for (int bits = 0; bits <= largest; ++bits) all[bits] = decode_narrow(dtype, bits);
    const auto [up, inward] = step(Tensor::from(all, {largest + 1}, dtype));
    const std::vector<float> above = up.to_vector<float>();
    const std::vector<float> below = inward.to_vector<float>();
    for (int bits = 0; bits < largest; ++bits) {
      ASSERT_EQ(above[bits], all[bits + 1]) << name(dtype);
      ASSERT_EQ(below[bits + 1], -all[bits]) << name(dtype);
    }
  }
  const Expr ends = asarray({-inf, 65504, nan, 0}, float16);
  EXPECT_EQ(text(nextafter(ends, asarray({0, inf, 0, -0.0}, float16))), "-65504 inf nan -0");
}

std::vector<double> edge_values(DType dtype) {
  if (dtype == bool_) return {0, 1};
  if (is_integer(dtype)) {
    const IntegerInfo range = iinfo(dtype);
    const double bits = range.bits;
    return {0, 1, -1, 2, -2, 7, -7, bits - 1, bits, 1.0 * range.min, 1.0 * range.max};
  }
  const FloatInfo format = finfo(dtype);
  return {0.0, -0.0, 1,  -1,  0.5,        -0.75,      2,
          2.5, -3,   10, -90, format.max, format.min, format.smallest_normal * format.eps,
          inf, -inf, nan};
}

/// Each function that takes these operands. Those that would only turn integers into floats are
/// left to the float types.
std::vector<Expr> every_function(const std::vector<Expr>& x, std::vector<std::string>& names) {
  std::vector<Expr> results;
  names.clear();
  const auto attempt = [&](const char* name, const std::function<Expr()>& call) {
    try {
      const Expr result = call();
      if (is_float(result.dtype()) && !is_float(x[0].dtype())) return;
      results.push_back(result);
      names.emplace_back(name);
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("the operands cannot be"));
    }
  };
  for (const UnaryFunction& f : unary_functions()) attempt(f.name, [&] { return f.call(x[0]); });
  for (const BinaryFunction& f : binary_functions())
    attempt(f.name, [&] { return f.call(x[0], x[1]); });
  return results;
}

class Elementwise : public BackendTest {
 protected:
  /// On every pair of edge values, against float64's result cast to the type.
  void check_every_function(DType dtype) {
    std::vector<double> first;
    std::vector<double> second;
    for (const double a : edge_values(dtype)) {
      for (const double b : edge_values(dtype)) {
        first.push_back(a);
        second.push_back(b);
      }
    }
    // Rows of three with gaps, so that the kernel does not repeat all this code for whole packs.
    const Shape shape = {std::ssize(first) / 3 + 1, 3};
    first.resize(element_count(shape));
    second.resize(first.size());
    const Layout layout{.strides = {4, 1}};
    const std::vector inputs = {tensor(first, shape, dtype, layout),
                                tensor(second, shape, dtype, layout)};
    std::vector<std::string> names;
    const Function all = [&](const std::vector<Expr>& x) { return every_function(x, names); };
    const std::vector<Tensor> results = jit(all)(inputs);
    const std::vector<Tensor> exact = reference(all, inputs);
    ASSERT_GT(results.size(), 20);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Tensor expected = Tensor::empty(shape, results[i].dtype());
      // float64 has other neighbours, so nextafter is compared with the evaluator's, in this type.
      const auto list = [&](const auto& x) {
        return asarray(std::vector<Expr>(x.begin(), x.end()), dtype);
      };
      expected.copy_from(names[i] == "nextafter"
                             ? Tensor::from(values(nextafter(list(first), list(second))), shape)
                             : exact[i]);
      EXPECT_TRUE(all_close(results[i], expected, tolerance(expected.dtype())))
          << names[i] << " of " << name(dtype);
    }
  }

 private:
  /// In units of the last place, so that tiny results count too.
  static std::optional<Tolerance> tolerance(DType dtype) {
    if (!is_float(dtype)) return std::nullopt;
    const double relative = finfo(dtype).eps * (is_narrow_float(dtype) ? 1 : 16);
    return Tolerance{relative, relative * finfo(dtype).smallest_normal};
  }
};
WARPFUSE_ON_EVERY_BACKEND(Elementwise);

TEST_P(Elementwise, EveryFunctionOnIntegers) {
  for (const DType dtype : {bool_, int8, uint8, int32, int64}) check_every_function(dtype);
}

TEST_P(Elementwise, EveryFunctionOnWideFloats) {
  for (const DType dtype : {float32, float64}) check_every_function(dtype);
}

TEST_P(Elementwise, EveryFunctionOnNarrowFloats) {
  check_every_function(bfloat16);
  // Kernels for the others differ only in how they round, which has its own test below.
  if (GetParam() != Backend::cpu) return;
  for (const DType dtype : {float8_e4m3fn, float8_e5m2, float16}) check_every_function(dtype);
}

TEST_P(Elementwise, CastsTruncateRoundAndSaturate) {
  const auto to_every_type = jit([](Expr x) {
    std::vector<Expr> results;
    results.reserve(all_dtypes.size());
    for (const DType dtype : all_dtypes) results.push_back(astype(x, dtype));
    return results;
  });
  const std::array<std::string, all_dtypes.size()> expected = {
      "0 1 1 1 1 1 1",
      "0 -1 127 127 127 -128 0",
      "0 0 255 255 255 0 0",
      "0 -1 465 65520 2147483647 -2147483648 0",
      "0 -1 465 65520 4294967296 -9.223372036854776e+18 0",
      "-0 -1.75 448 448 448 -448 nan",
      "-0 -1.75 448 57344 57344 -inf nan",
      "-0 -1.8125 465 inf inf -inf nan",
      "-0 -1.8125 464 65536 4294967296 -inf nan",
      "-0 -1.8125 465 65520 4294967296 -inf nan",
      "-0 -1.8125 465 65520 4294967296 -inf nan"};
  for (const DType from : {float32, float64}) {
    const auto results =
        to_every_type(tensor({-0.0, -1.8125, 465, 65520, 0x1p32, -inf, nan}, {7}, from));
    for (std::size_t i = 0; i < results.size(); ++i) {
      EXPECT_EQ(text(results[i]), expected[i]) << name(from) << " to " << name(all_dtypes[i]);
    }
  }
  EXPECT_EQ(text(to_every_type(tensor({-1, 256, 384}, {3}, int64))[1]), "-1 0 -128");
}

TEST_P(Elementwise, NarrowingGivesTheSameBitsEverywhere) {
  const auto narrow = jit([](Expr x) {
    return std::vector{astype(x, float8_e4m3fn), astype(x, float8_e5m2), astype(x, float16),
                       astype(x, bfloat16)};
  });
  std::vector<double> inputs;  // every tie of every type is among them
  for (int exponent = -140; exponent<120; exponent += exponent> - 40 && exponent < 10 ? 1 : 4) {
    for (int mantissa = 2048; mantissa < 4096; ++mantissa)
      inputs.push_back(std::ldexp(mantissa, exponent - 4));
  }
  const Tensor x = tensor(inputs, {std::ssize(inputs)});
  for (const Tensor& result : narrow(x)) {
    EXPECT_TRUE(same_bits(result, Tensor::from(inputs, x.shape(), result.dtype())));
  }
}

TEST_P(Elementwise, DivisionFloors) {
  const auto divide = jit([](Expr x) {
    return std::tuple(floor_divide(x, -2), x % -3, -x % 3, floor_divide(arange(16) - 8, 4));
  });
  for (const DType dtype : {int32, int64, float32}) {
    const auto [quotient, negative, positive, of_positions] =
        divide(tensor(values(arange(16)), {16}, dtype));
    using testing::ElementsAre;
    EXPECT_THAT(quotient.to_vector(),
                ElementsAre(0, -1, -1, -2, -2, -3, -3, -4, -4, -5, -5, -6, -6, -7, -7, -8));
    EXPECT_THAT(negative.to_vector(),
                ElementsAre(0, -2, -1, 0, -2, -1, 0, -2, -1, 0, -2, -1, 0, -2, -1, 0));
    EXPECT_THAT(positive.to_vector(), ElementsAre(0, 2, 1, 0, 2, 1, 0, 2, 1, 0, 2, 1, 0, 2, 1, 0));
    EXPECT_EQ(text(of_positions), "-2 -2 -2 -2 -1 -1 -1 -1 0 0 0 0 1 1 1 1");
  }
}

TEST_P(Elementwise, SpecialConstantsKeepTheirValue) {
  const auto pick = jit([](Expr x) {
    return where(x == 0, nan, where(x == 1, inf, where(x == 2, -inf, where(x == 3, -0.0, x))));
  });
  for (const DType dtype : {bfloat16, float32, float64}) {
    EXPECT_EQ(text(pick(tensor({0, 1, 2, 3, 4}, {5}, dtype))), "nan inf -inf -0 4");
  }
}

TEST_P(Elementwise, NarrowFloatsRoundOnlyWhereItShows) {
  const auto steps = jit([](Expr x) {
    return std::tuple(x + 256 - 256, astype(x + 256, bfloat16) - 256, x + 256 == 256, x == 0.1);
  });
  const auto [kept, cast, compared, constant] = steps(tensor({0.5, 0.1}, {2}, bfloat16));
  EXPECT_EQ(text(kept), "0.5 0.10009765625");
  EXPECT_EQ(text(cast), "0 0");
  EXPECT_EQ(text(compared), "1 1");
  EXPECT_EQ(text(constant), "0 1");
}

}  // namespace
}  // namespace warpfuse::test
