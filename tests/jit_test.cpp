// Tracing, argument checks and reports: what happens before anything runs.
#include "runtime/bounded_cache.hpp"
#include "runtime/call_key.hpp"
#include "support/harness.hpp"

namespace warpfuse::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Tensor ramp(const Shape& shape) {
  std::vector<float> values(element_count(shape));
  std::iota(values.begin(), values.end(), 0.0F);
  return Tensor::from(values, shape);
}

TEST(Jit, TracesAgainOnlyForNewShapesTypesAndKeys) {
  int traces = 0;
  const auto f = jit([&](Expr x, Expr scale, std::int64_t shift, const std::string& mode) {
    ++traces;
    return mode == "add" ? x * scale + shift : x * scale - shift;
  });
  const Tensor x = ramp({3});
  EXPECT_THAT(f(x, 2.0, 1, "add").to_vector(), ElementsAre(1, 3, 5));
  EXPECT_THAT(f(x.view({3}, {-1}, 2), 3.0, 1, "add").to_vector(), ElementsAre(7, 4, 1));
  EXPECT_EQ(traces, 1);
  EXPECT_THAT(f(x, 2.0, 2, "add").to_vector(), ElementsAre(2, 4, 6));
  EXPECT_THAT(f(x, 2.0, 1, "sub").to_vector(), ElementsAre(-1, 1, 3));
  EXPECT_THAT(f(x.view({2}), 2.0, 1, "add").to_vector(), ElementsAre(1, 3));
  EXPECT_EQ(f(Tensor::from<double>({0, 1, 2}, {3}), 2.0, 1, "add").dtype(), float64);
  EXPECT_EQ(traces, 5);
}

TEST(Jit, ReturnsTheFunctionsStructureAndInlinesInAnotherTrace) {
  const auto twice = jit([](Expr x) { return x + x; });
  const auto f = jit(
      [&](const std::vector<Expr>& xs) { return std::tuple(unstack(twice(xs[0])), sum(xs[1])); });
  const auto [rows, total] = f(std::vector{ramp({2, 2}), ramp({4})});
  ASSERT_EQ(rows.size(), 2);
  EXPECT_THAT(rows[1].to_vector(), ElementsAre(4, 6));
  EXPECT_THAT(total.to_vector(), ElementsAre(6));
}

TEST(Jit, RefusesAValueOfAnotherTrace) {
  std::optional<Expr> leaked;
  jit([&](Expr x) { return *(leaked = x); })(ramp({2}));
  EXPECT_THAT([&] { jit([&](Expr x) { return x + *leaked; })(ramp({2})); },
              raises("another trace"));
}

TEST(Jit, RefusesBadArgumentsAndWritesNothing) {
  const auto f = jit([](Expr x) { return std::pair(x + 1, x + 2); });
  const Tensor x = ramp({2, 2});
  const Tensor y = ramp({8});
  const Tensor a = y.view({2, 2});
  const Tensor b = y.view({2, 2}, {}, 4);
  const Tensor fixed = Tensor::wrap(static_cast<const void*>(b.data()), {2, 2}, float32, {});
  const Tensor elsewhere = Tensor::wrap(b.data(), {2, 2}, float32, Location::cuda());
  EXPECT_THAT([&] { f(x, out(a)); }, raises("has 2 outputs, but the call has 1"));
  EXPECT_THAT([&] { f(x, out()); }, raises("has 2 outputs, but the call has none"));
  EXPECT_THAT([&] { f(x, out(a, y)); }, raises("output 1 must be float32[2, 2], not float32[8]"));
  EXPECT_THAT([&] { f(x, out(a, Tensor::empty({2, 2}, int32))); }, raises("not int32[2, 2]"));
  EXPECT_THAT([&] { f(x, out(a, fixed)); }, raises("output 1 is read-only"));
  EXPECT_THAT([&] { f(x, out(a, b.view({2, 2}, {1, 1}))); }, raises("output 1 overlaps itself"));
  EXPECT_THAT([&] { f(x, out(a, a)); }, raises("outputs 0 and 1 overlap"));
  EXPECT_THAT([&] { f(x, out(y.view({2, 2}, {}, 3), a)); }, raises("outputs 0 and 1 overlap"));
  EXPECT_THAT([&] { f(x, out(a, elsewhere)); }, raises("both cpu and cuda:0"));
  EXPECT_THAT([&] { f(x.spec()); }, raises("float32[2, 2] is a spec; only explain, profile"));
  EXPECT_THAT([&] { f(x, target("h100")); }, raises("is for explain and precompile"));
  EXPECT_TRUE(same_bits(y, ramp({8})));
}

TEST(Signature, HoldsStridesAlignmentAndOverlaps) {
  const Tensor memory = Tensor::empty({64});
  const Shape shape = {1, 4};
  const std::vector<Tensor> tensors = {
      memory.view(shape, {99, 1}),      // input 0
      memory.view(shape, {0, -2}, 23),  // input 1, on 17, 19, 21 and 23
      memory.view(shape, {}, 2),        // input 2
      memory.view(shape),               // output 0, which is input 0 and half of input 2
      memory.view(shape, {7, 2}, 16)};  // output 1, between the elements of input 1
  std::vector<ArrayView> views(tensors.size());
  std::ranges::transform(tensors, views.begin(), &Tensor::array_view);
  const Graph graph{.inputs = std::vector<Spec>(3, {shape})};
  const std::vector<Spec> outputs(2, {shape});
  const CallKey key(graph, outputs, {.inputs = {views.data(), 3}, .outputs = {&views[3], 2}});
  const Signature expected{
      .inputs = {{{4, 1}, 16}, {{4, -2}, 4}, {{4, 1}, 8}},
      .outputs = {{{4, 1}, 16}, {{4, 2}, 16}},
      .overlaps = {{.output = 0, .input = 0, .identical = true}, {.output = 0, .input = 2}}};
  EXPECT_EQ(key.signature(), expected);
}

TEST(BoundedCache, DropsTheLeastRecentlyUsed) {
  BoundedCache<int> cache(2);
  cache.insert("a", std::make_shared<int>(1));
  const auto held = cache.insert("b", std::make_shared<int>(2));
  EXPECT_EQ(*cache.insert("b", std::make_shared<int>(5)), 2);
  EXPECT_EQ(*cache.find("a"), 1);
  cache.insert("c", std::make_shared<int>(3));
  EXPECT_EQ(cache.find("b"), nullptr);
  EXPECT_EQ(*cache.find("a") + *held + *cache.find("c"), 6);
}

TEST(Explain, ReportsEachStepForEveryTarget) {
  const auto f = jit([](Expr x, Expr w) { return nn::softmax(matmul(x, w)); });
  const Spec x = spec({512, 256}, bfloat16);
  const Spec w = spec({256, 1024}, bfloat16);
  for (const char* name : {"a100", "rtx3090", "l40s", "h100", "h200", "b200", "rtx5090"}) {
    const Report report = f.explain(x, w, target(name));
    ASSERT_EQ(report.steps.size(), 2) << report;
    EXPECT_EQ(report.steps[0].family, "library");
    EXPECT_EQ(report.steps[0].flops, 2 * 512 * 256 * 1024);
    EXPECT_GE(report.workspace_bytes, 512 * 1024 * 2);
    const StepReport& softmax = report.steps[1];
    EXPECT_EQ(softmax.bytes, 2 * 512 * 1024 * 2);
    EXPECT_GT(softmax.registers, 0);
    EXPECT_EQ(softmax.spill_bytes, 0);
    EXPECT_THAT(softmax.source, HasSubstr("#include"));
    EXPECT_THAT(to_string(report), testing::AllOf(HasSubstr(report.architecture),
                                                  HasSubstr("2.1 MB"), HasSubstr(softmax.reason)));
  }
  EXPECT_THAT([&] { f.explain(x, w, target("h1000")); }, raises("h1000"));

  const Stats before = stats();
  f.precompile(x, w, target("h100"));
  EXPECT_EQ(stats().compiles + stats().disk_hits, before.compiles + before.disk_hits);
  EXPECT_EQ(stats().launches, before.launches);
}

}  // namespace
}  // namespace warpfuse::test
