#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "emulator/emulator.hpp"
#include "support.hpp"
#include "support/harness.hpp"

namespace warpfuse::test {
namespace {

using Profile = BackendTest;
WARPFUSE_ON_BACKEND(emulator, Profile);
WARPFUSE_ON_BACKEND(gpu, Profile);

TEST_P(Profile, TimesEachStepAndWritesNothing) {
  const auto f = jit([](Expr x, Expr w) { return matmul(x, w) + 1; });
  const Tensor x = random({64, 64});
  const Tensor w = random({64, 64});
  if (device() == nullptr) {
    EXPECT_THAT([&] { f.profile(x, w); }, raises("explain"));
    return;
  }
  const Tensor before = x.to(Location::cpu());
  const Report report = f.profile(x, w, out(x));
  EXPECT_TRUE(same_bits(x.to(Location::cpu()), before));
  EXPECT_TRUE(report.measured);
  EXPECT_EQ(report.ceilings.origin, "measured");
  ASSERT_EQ(report.steps.size(), 2);
  for (const StepReport& step : report.steps) EXPECT_GT(step.seconds, 0);
  EXPECT_THAT(report.svg(), testing::HasSubstr("library: matmul"));
  EXPECT_THAT([&] { f.profile(x, w, target("h100")); }, raises("explain"));
}

TEST_P(Profile, LeavesTheRandomStateAlone) {
  const auto noisy = jit([](Expr x) { return x + random::uniform(x.shape()); });
  const Tensor x = random({64});
  if (device() == nullptr) return;
  seed(3);
  const Tensor expected = noisy(x);
  seed(3);
  noisy.profile(x);
  EXPECT_TRUE(same_bits(noisy(x).to(Location::cpu()), expected.to(Location::cpu())));
}

using FakeTimes = BackendTest;
WARPFUSE_ON_BACKEND(emulator, FakeTimes);

TEST_P(FakeTimes, GiveMediansAndNoShareAboveTheCeiling) {
  const auto f = jit([](Expr x) { return x + 1; });
  const Tensor x = random({4096});
  const double at_ceiling = 2 * 4096 * 4 / f.profile(x).ceilings.bytes;

  // Of every five timings, one is far too long and one far too short.
  const std::vector<double> factors{2, 1000, 2, 0.001, 2};
  std::size_t count = 0;
  auto& fake = emulator::instance().fake_seconds;
  const ScopedValue<std::function<double()>> noisy(
      fake, [&] { return at_ceiling * factors[count++ % factors.size()]; });
  const StepReport step = f.profile(x).steps.at(0);
  EXPECT_DOUBLE_EQ(step.seconds, 2 * at_ceiling);
  EXPECT_DOUBLE_EQ(step.share.value(), 0.5);

  fake = [&] { return at_ceiling / 2; };
  const Report fast = f.profile(x);
  EXPECT_FALSE(fast.share().has_value());
  EXPECT_THAT(to_string(fast), testing::HasSubstr("it beat the ceiling"));
}

}  // namespace
}  // namespace warpfuse::test
