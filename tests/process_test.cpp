// Forks and interruptions, while other threads work.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <latch>
#include <thread>

#include "cpu/parallel.hpp"
#include "process/interruption.hpp"
#include "process/lifetime.hpp"
#include "support/harness.hpp"

namespace warpfuse::test {
namespace {

/// Forks while another thread is in the scope that `enter` makes. The child must find that thread's
/// work complete, and be able to enter too.
void expect_fork_to_wait(const auto& enter) {
  std::atomic<bool> is_complete = false;
  std::latch entered(1);
  const std::jthread other([&] {
    const auto scope = enter();
    entered.count_down();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    is_complete = true;
  });
  entered.wait();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    const auto scope = enter();
    _exit(is_complete ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Forks, WaitForLocksAndIndivisibleWork) {
  Mutex mutex;
  expect_fork_to_wait([&] { return std::unique_lock(mutex); });
  expect_fork_to_wait([] { return Indivisible(); });
}

TEST(Interruptions, StopEveryThreadOfAnOperation) {
  const Interruptible scope([] { throw Error("asked to stop"); });
  const auto endless = [](std::int64_t /*begin*/, std::int64_t /*end*/) {
    for (;;) check_interruption();
  };
  EXPECT_THAT([&] { cpu::parallel_for(64, 1 << 20, endless); }, raises("asked to stop"));
}

}  // namespace
}  // namespace warpfuse::test
