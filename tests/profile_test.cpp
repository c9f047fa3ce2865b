#include <algorithm>
#include <cstddef>
#include <cstdint>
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

TEST_P(Profile, FlushesWithMemoryFromTheCallersAllocator) {
  struct Recording : Allocator {
    void* allocate(std::size_t bytes, Location location, Stream /*stream*/) override {
      sizes.push_back(bytes);
      return blocks.emplace_back(Tensor::empty({static_cast<std::int64_t>(bytes)}, uint8, location))
          .data();
    }
    void deallocate(void*, std::size_t, Location, Stream) noexcept override {}
    std::vector<std::size_t> sizes;
    std::vector<Tensor> blocks;
  } allocator;
  if (device() == nullptr) return;
  const auto f = jit([](Expr x) { return x + 1; });
  const Tensor x = random({64});
  f.profile(x);  // measures the ceilings
  f.profile(x, Options{.allocator = &allocator});
  const std::size_t flushed = std::max<std::size_t>(4 * device()->gpu().l2_bytes, 1);
  EXPECT_THAT(allocator.sizes, testing::Contains(flushed));
}

using RealTimes = BackendTest;
WARPFUSE_ON_BACKEND(gpu, RealTimes);

// Catches a wrong unit or count, and says nothing of speed: others may be using the GPU.
TEST_P(RealTimes, AreOfTheOrderThatTheHardwareAllows) {
  if (device() == nullptr) GTEST_SKIP() << "needs a GPU";
  const auto near = [](double estimate, double most) {
    return testing::AllOf(testing::Gt(estimate / 50), testing::Lt(estimate * most));
  };
  const Ceilings estimated = device()->gpu().ceilings;
  ASSERT_EQ(estimated.origin, "estimated");
  constexpr std::int64_t length = 1 << 26;
  const Report report = jit([](Expr x) { return x + 1; }).profile(Spec{{length}, float32});
  EXPECT_THAT(report.ceilings.bytes, near(estimated.bytes, 1.2));
  EXPECT_THAT(2.0 * length * sizeof(float) / report.seconds(), near(estimated.bytes, 1.5));
  // These estimates come from another model of GPU, so they are rougher.
  EXPECT_THAT(report.ceilings.tensor_flops, near(estimated.tensor_flops, 3));
  EXPECT_THAT(report.ceilings.float32_flops, near(estimated.float32_flops, 3));
  EXPECT_THAT(report.ceilings.float64_flops, near(estimated.float64_flops, 3));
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
