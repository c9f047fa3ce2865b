// Groups in C++. Python's tests cover the compositions.
#include <gmock/gmock.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>

#include "cuda/nccl_library.hpp"
#include "warpfuse/warpfuse.hpp"

namespace warpfuse {
namespace {

TEST(Dist, ASpecExplainsButDoesNotRun) {
  const auto group = dist::Group::spec(1, 4);
  const auto gather = jit([=](Expr x) { return dist::all_gather(x * 2, group); });
  const Report report = gather.explain(spec({256}), target("h100"));
  ASSERT_EQ(report.steps.size(), 2);
  EXPECT_EQ(report.steps[1].sent_bytes, 3 * 1024);
  EXPECT_THROW(gather(Tensor::empty({256}, float32, Location::cpu())), Error);
  EXPECT_THROW(dist::Group(nullptr), Error);
}

void expect_ranks_to_add_up(const dist::Group& group) {
  const auto total =
      jit([=] { return dist::all_reduce(full({3}, group.rank() + 1, int32), group); });
  EXPECT_THAT(total().to_vector<std::int32_t>(), testing::Each(3));
}

/// Runs in each of two processes, which share the GPU by each claiming a host of its own.
void be_rank(int rank, const std::filesystem::path& ids_file) {
  std::array<dist::UniqueId, 2> ids{};
  std::ifstream(ids_file).read(ids[0].data(), sizeof(ids));
  expect_ranks_to_add_up(dist::Group(ids[0], rank, 2, dist::Seconds(60)));

  const cuda::NcclLibrary nccl;
  cuda::NcclLibrary::NonBlocking config{.blocking = 1};
  ncclComm* callers = nullptr;
  ASSERT_EQ(nccl.ncclCommInitRankConfig(&callers, 2, ids[1], rank, &config), nccl.success);
  expect_ranks_to_add_up(dist::Group(callers, dist::Seconds(60)));
  EXPECT_EQ(nccl.ncclCommDestroy(callers), nccl.success);
}

TEST(gpuDist, TwoRanksFromAnIdAndFromACommunicator) {
  if (gpu_count() == 0) GTEST_SKIP() << "no NVIDIA GPU";
  const char *rank = std::getenv("NCCL_HOSTID"), *given = std::getenv("WARPFUSE_TEST_IDS");
  if (rank != nullptr && given != nullptr) return be_rank(std::stoi(rank), given);

  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  const auto file =
      std::filesystem::temp_directory_path() / fmt::format("warpfuse-ids-{}", getpid());
  const std::array ids{dist::unique_id(), dist::unique_id()};
  std::ofstream(file).write(ids[0].data(), sizeof(ids));
  const auto run = [&](int its_rank) {
    // NOLINTNEXTLINE(bugprone-command-processor): this program again, for one test
    return std::system(fmt::format("NCCL_HOSTID={} WARPFUSE_TEST_IDS='{}' /proc/{}/exe "
                                   "--gtest_brief=1 --gtest_filter='gpuDist.*'",
                                   its_rank, file.string(), getpid())
                           .c_str());
  };
  auto other = std::async(std::launch::async, run, 1);
  EXPECT_EQ(run(0), 0);
  EXPECT_EQ(other.get(), 0);
  std::filesystem::remove(file);
}

}  // namespace
}  // namespace warpfuse
