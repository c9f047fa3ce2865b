#include "runtime/faults.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <limits>
#include <map>
#include <mutex>

#include "cuda/cuda_device.hpp"
#include "device/transport.hpp"
#include "math/checks.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// One thread's words on one device. Never freed, since a captured graph may write them.
struct Inbox {
  Device* device = nullptr;
  Faults* words = nullptr;  // pinned
  Inbox* next = nullptr;    // of the same thread
};

struct Inboxes {
  /// Inboxes are made so many at a time, and as many wait before one is used again. So the kernels
  /// of a thread that has ended do not report to the next.
  static constexpr std::size_t batch = 512;

  std::mutex mutex;
  std::deque<Inbox> all;
  std::map<const Device*, std::deque<Inbox*>> unowned;
  std::vector<Inbox*> shared;
  std::vector<std::shared_ptr<void>> memory;
  std::string uncollected;  // from an inbox that was used again
  pid_t process = getpid();
};

Inboxes& inboxes() {
  static auto& instance = *new Inboxes;
  return instance;
}

thread_local Inbox* own_inboxes = nullptr;
thread_local bool shares_faults = false;

struct InboxReturner {
  ~InboxReturner() {
    if (inboxes().process != getpid()) return;
    const std::scoped_lock lock(inboxes().mutex);
    for (Inbox* inbox = std::exchange(own_inboxes, nullptr); inbox != nullptr; inbox = inbox->next)
      inboxes().unowned[inbox->device].push_back(inbox);
  }
};

Inbox* inbox_on(const Device& device) {
  Inbox* inbox = own_inboxes;
  while (inbox != nullptr && inbox->device != &device) inbox = inbox->next;
  return inbox;
}

bool has_fault(const Inbox& inbox) {
  Fault any = 0;
  for (Fault& word : *inbox.words) any |= std::atomic_ref(word).load(std::memory_order_relaxed);
  return any != 0;
}

/// Empties the inbox. A named cause replaces `message`, since a plain miss may only follow from it.
void take_faults(const Inbox& inbox, std::string& message) {
  if (!has_fault(inbox)) return;
  for (std::size_t cause = 0; cause < inbox.words->size(); ++cause) {
    const Fault fault = std::atomic_ref((*inbox.words)[cause]).exchange(0);
    if (fault == 0) continue;
    using Limits = std::numeric_limits<std::int32_t>;
    const auto index = static_cast<std::int32_t>(fault);
    const auto length = static_cast<std::int64_t>(fault >> 32) - 1;
    const bool is_clamped = index == Limits::max() || index == Limits::min();
    message = describe_miss(static_cast<OutOfRange>(cause),
                            fmt::format("{}{}", index, is_clamped ? " or beyond" : ""), length);
    if (length + 1 == std::numeric_limits<std::uint32_t>::max()) message += " or more";
  }
}

void report_uncollected_faults() {
  if (inboxes().process != getpid()) return;
  for (Device* device : cuda::started_devices()) {
    try {
      device->synchronize();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its words can still be read
    }
  }
  std::unique_lock lock(inboxes().mutex);
  std::string message = inboxes().uncollected;
  for (const Inbox& inbox : inboxes().all) take_faults(inbox, message);
  lock.unlock();
  if (message.empty()) return;
  fmt::print(stderr, "warpfuse: {}, in a call on the GPU whose error was never collected\n",
             message);
  std::exit(EXIT_FAILURE);  // glibc goes on with the other handlers, and takes this status
}

}  // namespace

Faults& faults_of_thread(Device& device) {
  if (const Inbox* inbox = inbox_on(device)) return *inbox->words;
  // Registered after the driver's own handlers, so that it runs before them.
  [[maybe_unused]] static const int reports = std::atexit(report_uncollected_faults);
  [[maybe_unused]] thread_local const InboxReturner returner;

  Inboxes& state = inboxes();
  const std::scoped_lock lock(state.mutex);
  std::deque<Inbox*>& unowned = state.unowned[&device];
  if (unowned.size() < Inboxes::batch) {
    constexpr std::size_t count = 2 * Inboxes::batch;
    auto* words = static_cast<Faults*>(
        state.memory.emplace_back(device.allocate_pinned(count * sizeof(Faults))).get());
    for (std::size_t i = 0; i < count; ++i)
      unowned.push_front(&state.all.emplace_back(Inbox{&device, new (words + i) Faults{}}));
  }
  Inbox* inbox = unowned.front();
  unowned.pop_front();
  take_faults(*inbox, state.uncollected);
  std::erase(state.shared, inbox);
  if (shares_faults) state.shared.push_back(inbox);
  inbox->next = std::exchange(own_inboxes, inbox);
  return *inbox->words;
}

void raise_fault(Device& device, Stream stream) {
  dist::raise_group_failure();
  const Inbox* inbox = inbox_on(device);
  if (inbox == nullptr || !has_fault(*inbox)) return;
  if (!device.capturing(stream)) device.synchronize(stream);
  collect_faults(&device);
}

void collect_faults(const Device* device) {
  dist::raise_group_failure();
  std::string message;
  const auto take = [&](const Inbox* inbox) {
    if (device == nullptr || inbox->device == device) take_faults(*inbox, message);
  };
  {
    const std::scoped_lock lock(inboxes().mutex);
    std::ranges::for_each(inboxes().shared, take);
  }
  for (const Inbox* inbox = own_inboxes; inbox != nullptr; inbox = inbox->next) take(inbox);
  if (!message.empty()) fail("{}, in an earlier call on the GPU", message);
}

void share_faults() { shares_faults = true; }

}  // namespace warpfuse
