#include "process/interruption.hpp"

#include <utility>

namespace warpfuse {
namespace {

thread_local Interruptible* innermost = nullptr;

}  // namespace

Interruptible::Interruptible(std::function<void()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(innermost, this)) {}

Interruptible::~Interruptible() { innermost = outer_; }

void check_interruption() {
  Interruptible* scope = innermost;
  if (scope == nullptr) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < scope->next_poll_) return;
  const auto due = std::exchange(scope->next_poll_, now + std::chrono::milliseconds(50));
  if (due == decltype(due){}) return;  // short work never polls
  // What `poll` itself runs, such as a signal's handler, must not poll again.
  const Interruptible polling([] {});
  scope->poll_();
}

}  // namespace warpfuse
