#include "gil.hpp"

#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "process/lifetime.hpp"

namespace warpfuse::python {
namespace {

using namespace std::chrono_literals;
using ExitClock = std::chrono::steady_clock;

struct ThisThread {
  PyThreadState* state = nullptr;  // while it is unlocked
  int calls = 0;                   // its CallsPython scopes
  bool ends_python = false;
};
thread_local ThisThread this_thread;

/// The CallsPython scopes of all threads that are not unlocked. The lock guards it.
int exposed_calls = 0;
/// Zero until Python begins to end. The wait is limited, since a later handler may join a thread.
std::atomic<ExitClock::time_point> others_wait_until;

bool must_wait() {
  const ExitClock::time_point end = others_wait_until;
  return end != ExitClock::time_point{} && !this_thread.ends_python && ExitClock::now() < end;
}

void unlock() {
  exposed_calls -= this_thread.calls;
  this_thread.state = PyEval_SaveThread();
}

void relock() {
  if (must_wait()) std::this_thread::sleep_until(others_wait_until.load());
  try {
    PyEval_RestoreThread(this_thread.state);
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
  exposed_calls += this_thread.calls;
}

void yield_to_exit() {
  if (!must_wait()) return;
  unlock();
  relock();
}

void poll_with_lock() {
  yield_to_exit();
  if (PyErr_CheckSignals() != 0) nb::raise_python_error();
}

void poll_without_lock() {
  if (gettid() != getpid()) return;  // only the main thread handles signals
  const Relocked locked;
  poll_with_lock();
}

void let_other_threads_leave() {
  guard_exit();
  this_thread.ends_python = true;
  const ExitClock::time_point start = ExitClock::now();
  others_wait_until = start + 3s;
  while (exposed_calls > this_thread.calls && ExitClock::now() < start + 1s) {
    const Unlocked unlocked;
    std::this_thread::sleep_for(1ms);
  }
}

}  // namespace

Unlocked::Unlocked() : interruptible_(poll_without_lock) { unlock(); }
Unlocked::~Unlocked() { relock(); }

Relocked::Relocked() : interruptible_(poll_with_lock) { relock(); }
Relocked::~Relocked() { unlock(); }

CallsPython::CallsPython() : interruptible_(poll_with_lock) {
  yield_to_exit();
  ++this_thread.calls;
  ++exposed_calls;
}

CallsPython::~CallsPython() {
  --this_thread.calls;
  --exposed_calls;
}

void prepare_for_exit() {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(let_other_threads_leave));
  pthread_atfork(nullptr, nullptr, [] { exposed_calls = this_thread.calls; });
}

}  // namespace warpfuse::python
