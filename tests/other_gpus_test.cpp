// The plans of GPUs other than Hopper.
#include "gradient/reverse.hpp"
#include "support/plans.hpp"

namespace warpfuse::test::plans {
namespace {

const std::vector<std::string> other_gpus{"a100", "rtx3090", "l40s", "b200", "rtx5090"};

void expect_one_attention_kernel(const Plan& plan, const std::string& target) {
  EXPECT_EQ(std::ranges::count(plan.steps, "attention", &Step::family), 1) << steps(plan);
  EXPECT_THAT(steps(plan), testing::Not(testing::AnyOf(HasSubstr("library"), HasSubstr("matmul"))));
  for (const Step& step : plan.steps) {
    EXPECT_LE(std::get<KernelCall>(step.call).launch.shared_bytes,
              named_gpu(target).shared_bytes_per_block);
  }
}

Expr causal_attention(const Expr& q, const Expr& k, const Expr& v) {
  return attention(q, k, v, {masks::causal()});
}

TEST(OtherGpus, AttendInOneKernelWithNothingForEachScore) {
  const auto paged = [](Expr q, Expr k, Expr v, Expr table, Expr lengths) {
    return paged_attention(q, {k, v, table, lengths}, {}, {masks::causal()});
  };
  constexpr std::int64_t length = 16'384;
  for (const std::string& target : other_gpus) {
    for (const std::int64_t size : {64, 96, 128, 256}) {
      SCOPED_TRACE(fmt::format("{}, heads of {}", target, size));
      const Spec q = narrow({1, 8, length, size}), k = narrow({1, 2, length, size});
      const Spec table{{4, length / 16}, int32}, lengths{{4}, int32};
      const Spec tokens = narrow({4, 8, size}), pages = narrow({4096, 16, 2, size});
      const Spec small_pages{pages.shape, float8_e4m3fn};
      for (const Plan& fused :
           {plan({target}, causal_attention, q, k, k),
            plan({target}, causal_attention, narrow({1, 8, 1, size}), k, k),
            plan({target}, paged, tokens, pages, pages, table, lengths),
            plan({target}, paged, tokens, small_pages, small_pages, table, lengths)}) {
        expect_one_attention_kernel(fused, target);
        EXPECT_LT(fused.workspace_bytes, length * length / 32);
      }
    }
  }
}

TEST(OtherGpus, TakeAttentionsGradientInHoppersKernelsAndLinearMemory) {
  const auto loss = [](Expr q, Expr k, Expr v) { return sum(square(causal_attention(q, k, v))); };
  const auto planned = [&](const std::string& target, std::int64_t length, std::int64_t size) {
    const Spec x = narrow({1, 8, length, size});
    return plan({target}, grad<0, 1, 2>(loss), x, x, x);
  };
  for (const std::int64_t size : {64, 128, 256}) {
    const Plan hoppers = planned("h100", 8192, size);
    for (const std::string& target : other_gpus) {
      SCOPED_TRACE(fmt::format("{}, heads of {}", target, size));
      const Plan own = planned(target, 8192, size);
      // The forward pass, and then all three gradients at once unless the heads are wide.
      EXPECT_EQ(std::ranges::count(own.steps, "attention", &Step::family), size > 128 ? 4 : 2);
      EXPECT_LE(own.steps.size(), hoppers.steps.size());
      EXPECT_LT(planned(target, 32'768, size).workspace_bytes, 4.1 * own.workspace_bytes);
    }
  }
}

TEST(OtherGpus, FuseAProductOnlyIfStoringItWouldCostMuch) {
  const auto layer = [](const Settings& settings, std::int64_t k) {
    return steps(plan(settings, linear_gelu, narrow({8192, k}), narrow({8192, k})));
  };
  for (const std::string target : {"a100", "rtx3090", "l40s", "rtx5090"}) {
    SCOPED_TRACE(target);
    EXPECT_EQ(layer({target}, 2048), "matmul");
    EXPECT_EQ(layer({target}, 2304), "library map");
    EXPECT_EQ(steps(plan({target}, linear, matrix, weights)), "library");
    // A few rows leave little to store, beside the weights that are read.
    EXPECT_EQ(steps(plan({target}, linear_gelu, narrow({16, 1024}), weights)), "library map");
    // The library has no fast kernel for odd rows.
    EXPECT_EQ(steps(plan({target}, linear, narrow({8192, 4096}), narrow({50'257, 4096}))),
              "matmul");
  }
  EXPECT_EQ(layer({.portable = true}, 8192), "matmul");
}

Expr scaled_linear(const Expr& x, const Expr& w) {
  return scaled_matmul(x, std::nullopt, w.mT(), std::nullopt);
}

TEST(OtherGpus, AB200LeavesItsProductsToTheLibrary) {
  EXPECT_EQ(steps(plan({"b200"}, swiglu, matrix, weights, weights)), "library library map");
  EXPECT_EQ(steps(plan({"b200"}, linear, matrix, narrow({50'257, 1024}))), "library");
  const Spec bytes{weights.shape, float8_e4m3fn};
  EXPECT_THAT(steps(plan({"b200"}, scaled_linear, bytes, bytes)), HasSubstr("library"));
}

TEST(OtherGpus, MultiplyTwoFp8OperandsAsTheyAreFromAdaOn) {
  const auto precision = [](const std::string& target, DType left, DType right) {
    return plan({target}, scaled_linear, Spec{{4096, 4096}, left}, Spec{{4096, 4096}, right})
        .steps.back()
        .precision;
  };
  for (const std::string target : {"a100", "rtx3090", "l40s", "rtx5090"}) {
    SCOPED_TRACE(target);
    EXPECT_EQ(precision(target, float8_e4m3fn, float8_e4m3fn) == "float8_e4m3fn",
              target == "l40s" || target == "rtx5090");
    EXPECT_EQ(precision(target, int8, int8), "int8");
    EXPECT_EQ(precision(target, bfloat16, float8_e4m3fn), "bfloat16 by float8_e4m3fn");
  }
}

}  // namespace
}  // namespace warpfuse::test::plans
