#include "support/harness.hpp"

namespace warpfuse::test {
namespace {

using ChunkedRun = BackendTest;
WARPFUSE_ON_EVERY_BACKEND(ChunkedRun);

/// Shows the most that a call held at once.
class PeakAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Location location, Stream stream) override {
    peak = std::max(peak, held_ += static_cast<std::int64_t>(bytes));
    const Shape shape{static_cast<std::int64_t>(bytes)};
    return blocks_.emplace_back(Tensor::empty(shape, uint8, location, {.stream = stream})).data();
  }
  void deallocate(void*, std::size_t bytes, Location, Stream) noexcept override {
    held_ -= static_cast<std::int64_t>(bytes);
  }

  std::int64_t peak = 0;

 private:
  std::int64_t held_ = 0;
  std::vector<Tensor> blocks_;
};

TEST_P(ChunkedRun, EqualsTheWholeRunWithinATenthOfTheMemory) {
  const auto f = jit([](Expr x, Expr scale) {
    const Expr slope = (roll(x, -1, 0) - roll(x, 1, 0)) * scale;
    return std::pair(slope, max(slope, 0));
  });
  const Tensor x = random({1001, 32});
  const Tensor on_host = x.to(Location::cpu());
  const std::int64_t cap = x.size() * 4 / 10;
  std::int64_t done = 0;
  const auto split =
      chunked(f, {.memory_cap = cap, .progress = [&](auto now, auto /*count*/) { done = now; }});

  PeakAllocator allocator;
  const Options options{.allocator = &allocator, .location = location()};
  const auto [slope, steepest] = split(on_host, 0.5, options);
  const auto [whole_slope, whole_steepest] = f(x, 0.5);
  EXPECT_TRUE(slope.location().is_cpu());
  EXPECT_TRUE(same_bits(slope, whole_slope));
  EXPECT_TRUE(same_bits(steepest, whole_steepest));

  const Chunks chunks = split.explain(x.spec(), 0.5, options);
  EXPECT_EQ(done, chunks.count);
  EXPECT_EQ(chunks.halo, 2);
  EXPECT_EQ(allocator.peak, chunks.device_bytes);
  EXPECT_LE(allocator.peak, cap);
}

TEST(Chunked, RefusesWhatNeedsASecondPass) {
  const auto centre = chunked([](Expr x) { return x - mean(x); });
  EXPECT_THAT([&] { centre.explain(Spec{{100}}, Options{.location = Location::cpu()}); },
              raises("subtract needs the sum over that axis"));
}

}  // namespace
}  // namespace warpfuse::test
