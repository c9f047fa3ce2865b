#include "cpu/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "process/interruption.hpp"
#include "support.hpp"

namespace warpfuse::cpu {
namespace {

const std::int64_t cores = std::max(std::thread::hardware_concurrency(), 1U);

}  // namespace

// Threads last for one operation. A pool would save microseconds, but would not survive a fork.
void parallel_for(std::int64_t count, std::int64_t cost,
                  const std::function<void(std::int64_t, std::int64_t)>& work) {
  constexpr std::int64_t steps_worth_a_thread = 1 << 16;
  const std::int64_t share = std::max(ceil_div(count, cores), ceil_div(steps_worth_a_thread, cost));
  std::atomic<bool> failed = false;
  const auto help = [&](std::int64_t begin) {
    const Interruptible until_failure([&] {
      if (failed) fail("an earlier range has failed");
    });
    work(begin, std::min(begin + share, count));
  };
  std::vector<std::future<void>> others;  // which are waited for, whatever happens
  try {
    for (std::int64_t begin = share; begin < count; begin += share)
      others.push_back(std::async(help, begin));
    work(0, std::min(share, count));
    for (std::future<void>& other : others) {
      wait_interruptibly(other);
      other.get();
    }
  } catch (...) {
    failed = true;
    throw;
  }
}

}  // namespace warpfuse::cpu
