#include "process/lifetime.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

namespace warpfuse {
namespace {

constinit std::mutex listing;  // guards the list of Mutexes
constinit Mutex* first_mutex = nullptr;

constinit std::mutex entrance;  // whoever waits for the Indivisible scopes holds it
constinit std::atomic<int> indivisible_threads = 0;
thread_local int indivisible_depth = 0;

constinit std::atomic<bool> exit_began = false;
thread_local bool exits_here = false;

/// With the entrance held. Inside a scope it cannot wait: the others may be waiting for this one.
void wait_for_indivisible_work() {
  while (indivisible_depth == 0 && indivisible_threads > 0)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void begin_exit() {
  exits_here = true;
  exit_began = true;
  const std::scoped_lock lock(entrance);
  wait_for_indivisible_work();
}

}  // namespace

struct ForkHandlers {
  static void before() {
    entrance.lock();
    wait_for_indivisible_work();
    listing.lock();
    for (Mutex* mutex = first_mutex; mutex != nullptr; mutex = mutex->next_) mutex->lock();
  }
  static void after() {
    for (Mutex* mutex = first_mutex; mutex != nullptr; mutex = mutex->next_) mutex->unlock();
    listing.unlock();
    entrance.unlock();
  }
  ForkHandlers() {
    pthread_atfork(before, after, after);
    guard_exit();
  }
};
const ForkHandlers fork_handlers;

Mutex::Mutex() {
  const std::scoped_lock lock(listing);
  next_ = first_mutex;
  if (next_ != nullptr) next_->previous_ = this;
  first_mutex = this;
}

Mutex::~Mutex() {
  const std::scoped_lock lock(listing);
  (previous_ != nullptr ? previous_->next_ : first_mutex) = next_;
  if (next_ != nullptr) next_->previous_ = previous_;
}

Indivisible::Indivisible() {
  if (indivisible_depth++ > 0) return;
  const std::scoped_lock lock(entrance);
  ++indivisible_threads;
}

Indivisible::~Indivisible() {
  if (--indivisible_depth == 0) --indivisible_threads;
}

bool is_exiting() { return exit_began; }
bool is_exiting_thread() { return exits_here; }

void guard_exit() {
  if (gettid() != getpid()) {
    std::atexit(begin_exit);
    return;
  }
  // NVRTC registers destructors as it goes, and those would run ahead of an earlier `atexit`. But
  // `exit` begins with its own thread's variables, and the main thread's end only then.
  struct Guard {
    ~Guard() { begin_exit(); }
  };
  [[maybe_unused]] thread_local const Guard guard;
}

}  // namespace warpfuse
