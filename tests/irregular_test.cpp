// Scans, sorts and packing from C++. tests/python/test_irregular.py has the many cases.
#include "support/values.hpp"

namespace warpfuse::test {
namespace {

using Irregular = BackendTest;
WARPFUSE_ON_KERNELS(Irregular);

TEST_P(Irregular, GivesKnownAnswers) {
  const auto everything = [](Expr x) {
    const auto [largest, places] = top_k(x, 2);
    const auto [kept, count] = compress(x > 1, x);
    return std::tuple(cumulative_sum(x), sort(x), argsort(x), largest, places, kept, count);
  };
  const auto results = check(everything, tensor({3, 1, 4, 1, 4}, {5}));
  std::vector<std::string> found(results.size());
  std::ranges::transform(results, found.begin(), [](const Tensor& x) { return text(x); });
  EXPECT_THAT(found, testing::ElementsAre("3 4 8 9 13", "1 1 3 4 4", "1 3 0 2 4", "4 4", "2 4",
                                          "3 4 4 0 0", "3"));
}

TEST_P(Irregular, LongRowsStayWithinTheirArrays) {
  const auto both = [](Expr x) { return std::tuple(cumulative_sum(x, 1), argsort(x)); };
  check(both, random({3, 5001}, int32));
}

}  // namespace
}  // namespace warpfuse::test
