// Long work on the host stops when it is asked to, as by Ctrl-C in Python.
#pragma once

#include <chrono>
#include <functional>
#include <future>

namespace warpfuse {

/// While it lives, this thread's long work calls `poll` every so often, which throws to stop it.
class Interruptible {
 public:
  explicit Interruptible(std::function<void()> poll);
  Interruptible(const Interruptible&) = delete;
  ~Interruptible();

 private:
  friend void check_interruption();

  std::function<void()> poll_;
  std::chrono::steady_clock::time_point next_poll_;  // zero until the first check
  Interruptible* outer_;
};

/// Cheap enough for every microsecond of work.
void check_interruption();

template <class T>
void wait_interruptibly(const std::future<T>& result) {
  while (result.wait_for(std::chrono::milliseconds(20)) == std::future_status::timeout)
    check_interruption();
}

}  // namespace warpfuse
