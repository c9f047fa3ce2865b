// Giving up Python's lock and taking it again. Ctrl-C stops the long work in any of these scopes.
//
// Once Python is ending, it kills a daemon thread that asks for the lock, and that aborts the
// process if C++ is on the thread's stack. So such a thread stops here for good instead, and the
// interpreter first gives those that are in Python code under ours a moment to get here.
#pragma once

#include "module.hpp"
#include "process/interruption.hpp"

namespace warpfuse::python {

/// A scope without the lock.
class Unlocked {
 public:
  Unlocked();
  ~Unlocked();

 private:
  Interruptible interruptible_;
};

/// A scope with the lock, inside an Unlocked one.
class Relocked {
 public:
  Relocked();
  ~Relocked();

 private:
  Interruptible interruptible_;
};

/// A scope with the lock, in which C++ may run Python code.
class CallsPython {
 public:
  CallsPython();
  ~CallsPython();

 private:
  Interruptible interruptible_;
};

/// Once, on import.
void prepare_for_exit();

}  // namespace warpfuse::python
