// Epilogues that strain the matmul family: in what they load, and in what they pick.
#include "support/harness.hpp"

namespace warpfuse::test {
namespace {

class Epilogue : public BackendTest {
 protected:
  /// Small integers, whose products and sums are exact.
  Tensor whole_numbers(const Shape& shape) {
    return tensor(uniform(shape, int32, -2, 3).to_vector(), shape, float16);
  }
};
WARPFUSE_ON_BOTH_PATHS(Epilogue);

TEST_P(Epilogue, TheProductIndexesATable) {
  const auto look_up = [](Expr a, Expr b, Expr bias, Expr table) {
    return take(table, astype(matmul(a, b) + bias, int32), 0);
  };
  check(look_up, whole_numbers({70, 8}), whole_numbers({8, 72}), whole_numbers({72}), random({40}));
}

TEST_P(Epilogue, APickFromALogSoftmaxStoresNoLogits) {
  const auto likelihood = [](Expr x, Expr w, Expr target) {
    return take_along_axis(nn::log_softmax(matmul(x, w.mT())), target, -1);
  };
  const Tensor x = whole_numbers({2, 35, 8});
  const Tensor w = whole_numbers({333, 8});
  const Tensor target = uniform({2, 35, 1}, int64, -333, 333);
  EXPECT_EQ(families(on_vectors<3>(likelihood), {x.spec(), w.spec(), target.spec()}),
            "matmul reduce");
  check(likelihood, x, w, target);
  const auto outside = [&] {
    jit(likelihood)(x, w, uniform({2, 35, 1}, int64, 333, 334), options());
    synchronize();
  };
  EXPECT_THAT(outside, raises("index 333"));
}

TEST_P(Epilogue, RowsThatStartMidVector) {
  const auto head = [](Expr x, Expr w, Expr bias) {
    const Expr y = matmul(x, w.mT()) + bias;
    return std::tuple(y, argmax(y, -1), min(y, -1));
  };
  const auto wide = [](Expr x, Expr w) { return astype(matmul(x, w.mT()), float32) * 2; };
  const Tensor x = whole_numbers({2, 35, 8});
  for (const std::int64_t n : {3, 33, 127, 191, 386, 577}) {
    SCOPED_TRACE(n);
    const Tensor w = whole_numbers({n, 8}), bias = whole_numbers({n});
    EXPECT_EQ(families(on_vectors<3>(head), {x.spec(), w.spec(), bias.spec()}), "matmul reduce");
    check(head, x, w, bias);
    check(wide, x, w);
  }
}

TEST(EpiloguePlan, ManyWholeInputsDoNotSpill) {
  const auto mixed = [](Expr x, Expr w, Expr a, Expr b, Expr c, Expr d) {
    return matmul(x, w.mT()) * a + b * c + d;
  };
  const Spec operand{{4096, 1024}, bfloat16};
  const Spec whole{{4096, 4096}, float32};
  const Report report =
      jit(mixed).explain(operand, operand, whole, whole, whole, whole, target("h100"));
  ASSERT_EQ(report.steps.size(), 1);
  EXPECT_EQ(report.steps[0].spill_bytes, 0);
}

}  // namespace
}  // namespace warpfuse::test
