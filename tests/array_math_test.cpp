// What the array math means, on small arrays. The expected values are NumPy's.
#include "support/values.hpp"

namespace warpfuse::test {
namespace {

constexpr Slice whole;

TEST(Creation, Ranges) {
  EXPECT_EQ(text(arange(5, -2, -3)), "5 2 -1");
  EXPECT_EQ(text(arange(0.5, 2, 0.5)), "0.5 1 1.5");
  EXPECT_EQ(text(arange(3, 1)), "");
  EXPECT_EQ(text(arange(INT64_MAX - 2, INT64_MAX) - INT64_MAX), "-2 -1");
  EXPECT_EQ(text(linspace(1, 2, 5)), "1 1.25 1.5 1.75 2");
  EXPECT_EQ(text(linspace(1, 2, 2, float64, false)), "1 1.5");
  EXPECT_EQ(text(linspace(1, 2, 1)), "1");
}

TEST(Creation, Matrices) {
  EXPECT_EQ(text(eye(2, 3, 1)), "[2, 3] 0 1 0 0 0 1");
  EXPECT_EQ(text(tril(counting({2, 3}) + 1)), "[2, 3] 1 0 0 4 5 0");
  EXPECT_EQ(text(triu(counting({2, 3}) + 1, 1)), "[2, 3] 0 2 3 0 0 6");
  EXPECT_EQ(text(meshgrid({arange(3), arange(2)})[0]), "[2, 3] 0 1 2 0 1 2");
  EXPECT_EQ(text(meshgrid({arange(3), arange(2)}, "ij")[0]), "[3, 2] 0 0 1 1 2 2");
}

TEST(Manipulation, Views) {
  const Expr x = counting({2, 3});
  EXPECT_EQ(text(x.T()), "[3, 2] 0 3 1 4 2 5");
  EXPECT_EQ(text(reshape(flip(x, 1), {-1})), "2 1 0 5 4 3");
  EXPECT_EQ(moveaxis(counting({2, 3, 4}), {0, 1}, {-1, 0}).shape(), (Shape{3, 4, 2}));
  EXPECT_EQ(expand_dims(x, {0, -1}).shape(), (Shape{1, 2, 3, 1}));
  EXPECT_EQ(squeeze(counting({1, 2, 1})).shape(), Shape{2});
  EXPECT_EQ(text(repeat(x, 2, 0)), "[4, 3] 0 1 2 0 1 2 3 4 5 3 4 5");
  EXPECT_EQ(text(tile(arange(2), {2, 2})), "[2, 4] 0 1 0 1 0 1 0 1");
}

TEST(Manipulation, Joins) {
  const Expr x = counting({2, 3});
  EXPECT_EQ(text(concat({x, zeros({2, 0}), full({2, 1}, 0.5)}, 1)), "[2, 4] 0 1 2 0.5 3 4 5 0.5");
  EXPECT_EQ(text(stack(unstack(x), 1)), text(x.T()));
  EXPECT_EQ(text(stack(unstack(arange(300)))), text(arange(300)));
  EXPECT_EQ(text(roll(x, 1)), "[2, 3] 5 0 1 2 3 4");
  EXPECT_EQ(text(roll(x, {1, -4}, {0, 1})), "[2, 3] 4 5 3 1 2 0");
  EXPECT_EQ(text(diff(square(arange(5)), 0, 2, 1)), "2 2 2 2");
}

TEST(Manipulation, PaddingWiderThanTheArray) {
  const Expr x = arange(1, 4);
  EXPECT_EQ(text(pad(x, {{1, 2}}, "constant", 9)), "9 1 2 3 9 9");
  EXPECT_EQ(text(pad(x, {{2, 1}}, "edge")), "1 1 1 2 3 3");
  EXPECT_EQ(text(pad(x, {{5, 2}}, "reflect")), "2 1 2 3 2 1 2 3 2 1");
  EXPECT_EQ(text(pad(x, {{2, 7}}, "symmetric")), "2 1 1 2 3 3 2 1 1 2 3 3");
  EXPECT_EQ(text(pad(x, {{4, 1}}, "wrap")), "3 1 2 3 1 2 3 1");
  EXPECT_ERROR(pad(zeros({0}), {{1, 1}}, "edge"), "cannot extend empty axis 0");
}

TEST(Indexing, Slices) {
  const Expr x = arange(6);
  EXPECT_EQ(text(x(Slice{-2, 100})), "4 5");
  EXPECT_EQ(text(x(Slice{.step = -4})), "5 1");
  EXPECT_EQ(text(x(Slice{3, -100, -1})), "3 2 1 0");
  EXPECT_EQ(text(x(Slice{.step = INT64_MIN})), "5");
  EXPECT_EQ(text(x(Slice{4, 2})), "");
  EXPECT_EQ(text(counting({2, 3})(ellipsis, -1, newaxis)), "[2, 1] 2 5");
  EXPECT_ERROR(x[6], "index 6 is out of range for an axis of length 6");
  EXPECT_ERROR(x(0, 0), "2 indices are too many for the shape [6]");
  EXPECT_ERROR(x[x > 2], "depends on the data");
  EXPECT_ERROR(x[x * 0.5], "must have an integer type");
}

TEST(Indexing, ArraysStayInPlaceOnlyWhenTheyAreNeighbours) {
  const Expr x = counting({2, 3, 4});
  const Expr i = asarray({1, 0});
  EXPECT_EQ(text(x(whole, i, i)), "[2, 2] 5 0 17 12");
  EXPECT_EQ(text(x(i, whole, i)), "[2, 3] 13 17 21 0 4 8");
  EXPECT_EQ(text(x(1, whole, i)), "[2, 3] 13 17 21 12 16 20");
  EXPECT_EQ(text(x(0, i(whole, newaxis), i - 2)), "[2, 2] 7 6 3 2");
  EXPECT_EQ(text(take(x[0], i, 1)), "[3, 2] 1 0 5 4 9 8");
  EXPECT_EQ(text(take_along_axis(counting({2, 3}), i(whole, newaxis))), "[2, 1] 1 3");
}

TEST(Indexing, Modes) {
  const Expr x = arange(1.0, 4);
  const Expr i = asarray({-1, 1, 3});
  EXPECT_EQ(text(x.at(i).get(IndexMode::fill)), "nan 2 nan");
  EXPECT_EQ(text(x.at(i).get(IndexMode::fill, 7)), "7 2 7");
  EXPECT_EQ(text(x.at(i).get(IndexMode::clip)), "1 2 3");
  EXPECT_EQ(text(x.at(i).set(9, IndexMode::drop)), "1 9 3");
  EXPECT_EQ(text(x.at(-1).set(9, IndexMode::drop)), "1 2 3");
  EXPECT_EQ(text(zeros({0}).at(i).get(IndexMode::fill, 7)), "7 7 7");
  EXPECT_ERROR(zeros({0})[i], "every index is out of range");
}

TEST(Indexing, Assignment) {
  const Expr x = counting({2, 3});
  const Expr i = asarray({2, 0, 2});
  EXPECT_EQ(text(x.at(whole, Slice{.step = -2}).set(asarray({8, 9}))), "[2, 3] 9 1 8 9 4 8");
  EXPECT_EQ(text(x.at(1, i).set(asarray({7, 8, 9}))), "[2, 3] 0 1 2 8 4 9");
  EXPECT_EQ(text(x.at(1, i).add(10)), "[2, 3] 0 1 2 13 4 25");
  EXPECT_EQ(text(x.at(x % 2 == 1).set(-1)), "[2, 3] 0 -1 2 -1 4 -1");
  EXPECT_EQ(text(x.at(asarray({false, true}), Slice{1}).add(asarray({10, 20}))),
            "[2, 3] 0 1 2 3 14 25");
  EXPECT_ERROR(x.at(x > 1).set(arange(4)), "the count of a mask");
  EXPECT_ERROR(x.at(0).set(arange(2)), "at.set: the shape [2] does not broadcast to [3]");
  EXPECT_ERROR(x.at(0).add(0.5), "cannot add float32 to int64");
}

TEST(Indexing, SearchSorted) {
  const Expr sorted = asarray({1, 2, 2, 5, nan});
  const Expr wanted = asarray({0, 2, 9, nan});
  EXPECT_EQ(text(searchsorted(sorted, wanted)), "0 1 4 4");
  EXPECT_EQ(text(searchsorted(flip(sorted), wanted, "right", 4 - arange(5))), "0 3 4 5");
}

TEST(Statistics, OverAnyAxes) {
  const Expr x = counting({2, 2, 3});
  EXPECT_EQ(text(sum(x, {0, 2})), "24 42");
  EXPECT_EQ(text(prod(x[0] + 1, 0, true)), "[1, 3] 4 10 18");
  EXPECT_EQ(text(argmin(abs(x - 7), {0, 2})), "4 2");
  EXPECT_EQ(text(mean(x, {0, 1})), "4.5 5.5 6.5");
  EXPECT_EQ(text(var(x[0], -1, false, 1)), "1 1");
  EXPECT_EQ(text(std(x[0], 0)), "1.5 1.5 1.5");
  EXPECT_EQ(text(stack({all(x), any(x), count_nonzero(x)})), "0 1 11");
  EXPECT_EQ(text(sum(full({3}, 100, int8), {}, true, int8)), "44");
}

TEST(Products, Matmul) {
  for (const DType dtype : {int8, int64, float16, float32, float64}) {
    const Expr a = counting({2, 3}, dtype);
    EXPECT_EQ(matmul(a, a.mT()).dtype(), dtype);
    EXPECT_EQ(text(matmul(a, a.mT())), "[2, 2] 5 14 14 50");
    EXPECT_EQ(text(matmul(a, a[0])), "5 14");
    EXPECT_EQ(text(matmul(a[1], a[0])), "[] 14");
    EXPECT_EQ(text(matmul(a[0], counting({2, 3, 2}, dtype))), "[2, 2] 10 13 28 31");
    EXPECT_EQ(text(matmul(zeros({1, 0}, dtype), zeros({0, 2}, dtype))), "[1, 2] 0 0");
  }
  EXPECT_EQ(text(matmul(eye(2, 2, 0, bool_), ones({2}, bool_))), "1 1");
  EXPECT_EQ(text(matmul(full({2, 2}, 16, float8_e4m3fn), full({2}, 16, float8_e4m3fn))), "448 448");
}

TEST(Products, Float8IsRoundedOnce) {
  // The sum is just above a tie of float8_e5m2, and would land on it in 16 bits.
  const Expr row = asarray({32768, 4096, 1}, float8_e5m2);
  EXPECT_EQ(text(matmul(row, ones({3, 2}, float8_e5m2))), "40960 40960");
}

TEST(Products, Contractions) {
  const Expr a = counting({2, 3}, float32);
  const Expr square = counting({3, 3}, float32);
  EXPECT_EQ(text(einsum("ii->i", {square})), "0 4 8");
  EXPECT_EQ(text(einsum("ii", {square})), "[] 12");
  EXPECT_EQ(text(einsum("ba", {a})), text(a.T()));
  EXPECT_EQ(text(einsum("ij, jk, lk -> li", {a, square, a})),
            text(matmul(matmul(a, square), a.T()).T()));
  EXPECT_EQ(text(einsum("...j,...j", {a, a(Slice{0, 1})})), "5 14");
  EXPECT_EQ(text(einsum("i,j", {a[0], a(whole, 1)})), "[3, 2] 0 0 1 4 2 8");
  EXPECT_EQ(text(tensordot(a, a)), "[] 55");
  EXPECT_EQ(text(tensordot(a, a, std::vector{1}, std::vector{-1})), "[2, 2] 5 14 14 50");
  EXPECT_EQ(text(vecdot(a, a, 0)), "9 17 29");
  EXPECT_ERROR(einsum("ij,jk", {a, a}), "does not match another of length 3");
  EXPECT_ERROR(einsum("ij->k", {a}), "one that no operand has");
  EXPECT_ERROR(einsum("i", {a}), "does not match the shape [2, 3]");
  EXPECT_ERROR(einsum("i$", {a}), "something other than letters");
}

using Addressing = BackendTest;
WARPFUSE_ON_KERNELS(Addressing);
using BadIndices = BackendTest;
WARPFUSE_ON_EVERY_BACKEND(BadIndices);

TEST_P(BadIndices, AnIndexOutOfRangeRaisesAndTheNextCallWorks) {
  const auto gather = jit([](Expr x, Expr i) { return x[i]; });
  const auto scatter = jit([](Expr x, Expr i) { return x.at(i).set(9); });
  const Tensor x = tensor({1, 2, 3}, {3});
  for (const double bad : {3.0, -4.0, 0x1p40}) {
    const Tensor i = tensor({0, bad}, {2}, int64);
    EXPECT_ERROR((gather(x, i), synchronize()), "out of range");
    EXPECT_ERROR((scatter(x, i), synchronize()), "out of range");
  }
  EXPECT_EQ(text(gather(x, tensor({-3, 2}, {2}, int64))), "1 3");
}

TEST_P(Addressing, DroppedSlotsWriteNothing) {
  const auto store = [](Expr cache, Expr slots, Expr rows) {
    return std::tuple(cache.at(slots).set(rows, IndexMode::drop),
                      cache.at(slots).get(IndexMode::fill));
  };
  const Tensor cache = random({4, 24}, bfloat16);
  const Tensor slots = tensor({-1, 4, -5}, {3}, int32);
  EXPECT_TRUE(same_bits(check(store, cache, slots, random({3, 24}, bfloat16))[0], cache));
}

TEST_P(Addressing, RepeatedIndices) {
  const auto write = [](Expr x, Expr i, Expr v) {
    return std::tuple(x.at(i).set(v), x.at(i).add(v));
  };
  check(write, random({7, 5}, int32), uniform({300}, int8, -7, 7), random({300, 5}, int32));
}

TEST_P(Addressing, JoinsAndViewsOfAStridedArray) {
  const auto arrange = [](Expr x) {
    return std::tuple(roll(pad(x, {{1, 9}}, "reflect"), 2, 1), tile(x.mT(), {2, 1}),
                      x.at(Slice{1, 3}, Slice{.step = -2}).set(0));
  };
  check(arrange, random({5, 7}, float16, {.strides = {-16, 2}, .offset = 1}));
}

}  // namespace
}  // namespace warpfuse::test
