// Builds the family that docs/extending.md shows, and adds it to the planner's table.
#include <gmock/gmock.h>

#include "emulator/emulator.hpp"
#include "graph/transform.hpp"
#include "lower/source.hpp"
#include "plan/plan.hpp"
#include "runtime/loaded_plan.hpp"
#include "support.hpp"
#include "warpfuse/warpfuse.hpp"

namespace warpfuse::manual {
namespace {

#include "extending_examples.inc"

TEST(Emulator, RunsTheManualsFamily) {
  const Shape shape{300, 3};
  Trace trace;
  const Expr terms = trace.input({shape, float32}) * 2 + 1;
  const Graph graph = trace.finish({cumulative_sum(terms, 1)}).graph();
  Device& device = emulator::instance();
  EXPECT_EQ(make_plan(graph, row_major_signature(graph), device.gpu()).steps.size(), 2);

  std::vector families(all_families().begin(), all_families().end());
  families.push_back(&row_scan_family);
  const Plan plan = make_plan(graph, row_major_signature(graph), device.gpu(), families);
  ASSERT_EQ(plan.steps.size(), 1);
  EXPECT_THAT(plan.steps[0].operations, testing::ElementsAre("multiply", "add", "row scan"));
  EXPECT_EQ(plan.workspace_bytes, 0);

  std::vector<float> in(900), out(900), expected(900);
  for (int i = 0; i < 900; ++i) {
    in[i] = static_cast<float>(i % 7);
    expected[i] = (i % 3 > 0 ? expected[i - 1] : 0) + 2 * in[i] + 1;
  }
  LoadedPlan(plan, device)
      .launch({.inputs = std::array{ArrayView{in.data(), float32, shape}},
               .outputs = std::array{ArrayView{out.data(), float32, shape}}},
              nullptr);
  EXPECT_EQ(out, expected);
}

}  // namespace
}  // namespace warpfuse::manual
