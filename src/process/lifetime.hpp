// What lets one thread fork, or end the process, while others are at work.
#pragma once

#include <mutex>

namespace warpfuse {

/// A fork waits until it is free, so the child finds it so. Under it, take no other lock and make
/// no other Mutex. Locks that only a GPU's calls take need not be these: a child has no GPU.
class Mutex : public std::mutex {
 public:
  Mutex();
  ~Mutex();

 private:
  friend struct ForkHandlers;
  Mutex* previous_ = nullptr;
  Mutex* next_ = nullptr;
};

/// A fork, and the end of the process, wait for this scope to end. It is for work under locks that
/// are not ours, such as NVRTC's or that of a local static.
class Indivisible {
 public:
  Indivisible();
  Indivisible(const Indivisible&) = delete;
  ~Indivisible();
};

/// Whether any thread has called `exit`, and whether this one has.
bool is_exiting();
bool is_exiting_thread();

/// Makes `exit` wait for Indivisible work before any library's destructors run. That holds for
/// the main thread once that has called this or loaded us; on another, for the destructors that
/// have been registered so far.
void guard_exit();

}  // namespace warpfuse
