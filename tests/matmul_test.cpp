// The matmul family.
#include "support/harness.hpp"

namespace warpfuse::test {
namespace {

class Matmul : public BackendTest {
 protected:
  /// Multiples of 1/4 within ±1, so that their products and sums of them are exact.
  Tensor coarse(const Shape& shape, DType dtype = bfloat16, const Layout& layout = {}) {
    std::vector<double> values = uniform(shape, int32, -4, 5).to_vector();
    for (double& value : values) value /= 4;
    return tensor(values, shape, dtype, layout);
  }
  /// With its last two axes swapped in memory.
  Tensor column_major(std::int64_t rows, std::int64_t columns, DType dtype = bfloat16) {
    return coarse({rows, columns}, dtype, {.strides = {1, rows}});
  }
};
WARPFUSE_ON_BOTH_PATHS(Matmul);

/// What the two paths do differently, so that the emulator runs both.
using MatmulSchedule = Matmul;
WARPFUSE_ON_BOTH_PATHS(MatmulSchedule);
WARPFUSE_ON_BACKEND(emulator_portable, MatmulSchedule);

const auto scaled = [](Expr a, Expr b) { return matmul(a, b) * 0.25; };

TEST_P(MatmulSchedule, EitherOperandTransposed) {
  check(scaled, coarse({72, 136}), coarse({136, 200}));
  check(scaled, coarse({72, 136}), column_major(136, 200));
  check(scaled, column_major(72, 136, float16), coarse({136, 200}, float16));
  check(scaled, column_major(72, 136), column_major(136, 200));
}

TEST_P(MatmulSchedule, ManyTilesWrapTheRing) {
  // The emulator's few SMs need less to reach the largest tiles.
  const std::int64_t m = on_gpu() ? 4500 : 650;
  check(scaled, coarse({m, 72}), column_major(72, on_gpu() ? 3000 : 568));
  check(scaled, coarse({m - 140, 520}), coarse({520, on_gpu() ? 3072 : 384}));
}

TEST_P(Matmul, RowsThatTensorCopiesCannotAddress) {
  const auto product = [](Expr a, Expr b) { return matmul(a, b); };
  check(product, coarse({67, 99}), column_major(99, 131));
  check(product, coarse({67, 64}, bfloat16, {.offset = 1}), column_major(64, 131));
}

TEST_P(Matmul, DegenerateSizes) {
  for (const auto& [m, n, k] :
       {std::tuple(5, 8, 0), {0, 8, 8}, {70, 1, 40}, {70, 16, 1}, {1, 72, 64}}) {
    SCOPED_TRACE(testing::Message() << m << " " << n << " " << k);
    check(scaled, coarse({m, k}), coarse({k, n}));
  }
}

TEST_P(Matmul, BatchedAndBroadcastThroughViews) {
  const auto heads = [](Expr q, Expr k, Expr slope) {
    return matmul(permute_dims(q, {0, 2, 1, 3}), k.mT()) * reshape(slope, {-1, 1, 1});
  };
  check(heads, coarse({2, 40, 3, 16}), coarse({2, 1, 48, 16}), coarse({3}));
}

TEST_P(Matmul, MoreBatchesThanAGridHas) {
  const std::int64_t batch = on_gpu() ? 70'000 : 70;
  check(scaled, coarse({batch, 8, 8}), coarse({batch, 8, 8}));
}

TEST_P(Matmul, EveryKindOfEpilogueInput) {
  const auto mixed = [](Expr a, Expr b, Expr by_row, Expr by_column, Expr whole) {
    const Expr i = arange(a.shape()[0]);
    const Expr y = matmul(a, b) * expand_dims(by_row, 1) + by_column + whole;
    return std::tuple(where(expand_dims(i, 1) >= i, y, 0), astype(y, float32) > 0.25);
  };
  check(mixed, coarse({136, 8}), coarse({8, 136}), coarse({136}), coarse({136}),
        coarse({136, 136}, float32));
}

TEST_P(Matmul, OutputsWrittenThroughViews) {
  const auto heads = [](Expr x, Expr w, Expr bias) {
    return permute_dims(reshape(matmul(x, w), {2, 40, 3, 24}), {0, 2, 1, 3}) + bias;
  };
  check(heads, coarse({2, 40, 32}), coarse({32, 72}), coarse({3, 1, 24}));
  check([](Expr a, Expr b) { return nn::relu(matmul(a, b)).mT(); }, coarse({72, 32}),
        coarse({32, 40}));
}

TEST_P(Matmul, TwoProductsThatShareAnOperand) {
  const auto gated = [](Expr x, Expr gate, Expr up) {
    return nn::silu(matmul(x, gate)) * matmul(x, up);
  };
  check(gated, coarse({140, 72}), column_major(72, 168), column_major(72, 168));
  check(gated, coarse({140, 72}), coarse({72, 168}), coarse({72, 168}));
  check([](Expr x, Expr gate, Expr up) { return matmul(gate, x) * matmul(up, x); },
        coarse({72, 88}), coarse({100, 72}), coarse({100, 72}));
  const auto packed = [](Expr x, Expr both) {
    const Expr y = matmul(x, both.mT());
    return y(ellipsis, Slice{.step = 2}) * y(ellipsis, Slice{1, {}, 2});
  };
  check(packed, coarse({2, 20, 72}), coarse({96, 72}));
}

TEST_P(MatmulSchedule, PaddingNeverWinsAReduction) {
  const auto rows = [](Expr a, Expr b) {
    const Expr y = matmul(a, b);
    return std::tuple(max(y, 1), nn::logsumexp(y), argmax(y, 1));
  };
  const Tensor positive = uniform({70, 8}, int32, 1, 4);
  const Tensor negative = uniform({8, 1001}, int32, -4, 0);
  check(rows, tensor(positive.to_vector(), {70, 8}, bfloat16),
        tensor(negative.to_vector(), {8, 1001}, bfloat16, {.strides = {1, 8}}));
}

TEST_P(MatmulSchedule, ReductionsDownColumns) {
  const auto columns = [](Expr a, Expr b) {
    return std::tuple(sum(square(matmul(a, b)), 1), argmin(matmul(a, b), 1));
  };
  check(columns, coarse({2, 300, 8}), coarse({2, 8, 40}));
}

TEST_P(Matmul, CappedCrossEntropy) {
  const auto loss = [](Expr x, Expr w, Expr target) {
    return nn::cross_entropy(5 * tanh(matmul(x, w.mT()) / 5), target, 3, "none");
  };
  const Tensor x = coarse({90, 64});
  const Tensor w = coarse({333, 64});
  check(loss, x, w, uniform({90}, int64, 0, 6));
  check(loss, x, w, uniform({90}, int64, 0, 333));
  const auto outside = [&] {
    jit(loss)(x, w, uniform({90}, int64, 333, 334), options());
    synchronize();
  };
  EXPECT_THAT(outside, raises("index 333"));
}

TEST_P(Matmul, PartsOfKOverflowFloat16ButTheirSumDoesNot) {
  constexpr std::int64_t k = 16384;
  std::vector<double> signs(k * 8, 16);
  std::fill(signs.begin() + k * 4, signs.end() - 8, -16);
  const Tensor a = tensor(std::vector(3 * k, 16.0), {3, k}, float16);
  const Tensor b = tensor(signs, {k, 8}, float16);
  EXPECT_EQ(families(on_vectors<2>(scaled), {a.spec(), b.spec()}), "matmul reduce");
  check(scaled, a, b);
}

TEST_P(Matmul, AResidualInPlaceButNotAnOperand) {
  const auto step = [](Expr x, Expr a, Expr b) { return x + matmul(a, b); };
  const Tensor x = coarse({136, 136});
  const Tensor a = coarse({136, 136});
  const Tensor b = coarse({136, 136});
  const Tensor expected = reference(on_vectors<3>(step), {x, a, b})[0];
  EXPECT_TRUE(all_close(jit(step)(x, a, b, out(x), options()), expected));
  const Tensor again = reference(on_vectors<3>(step), {x, a, b})[0];
  EXPECT_TRUE(all_close(jit(step)(x, a, b, out(a), options()), again));
}

}  // namespace
}  // namespace warpfuse::test
