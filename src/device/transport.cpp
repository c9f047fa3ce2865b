#include "device/transport.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>

#include "process/lifetime.hpp"
#include "support.hpp"

namespace warpfuse::dist {
namespace {

Mutex failing;  // guards every transport's reason, and the next
constinit std::string* unreported = nullptr;
constinit std::atomic<bool> has_unreported = false;

/// Transfers wait for the join. In the emulator, a plan that joins too late then gives wrong
/// results.
class HostTransport final : public Transport {
 public:
  HostTransport(int size, std::function<void(const Transfer&)> run)
      : size_(size), run_(std::move(run)) {}

  void compare(const std::string& signature, bool, Stream) override {
    const std::uint64_t mine = std::hash<std::string>()(signature);
    std::vector<std::uint64_t> all(size_);
    run({Exchange::all_gather, 0, int64, reinterpret_cast<const std::byte*>(&mine), sizeof(mine),
         reinterpret_cast<std::byte*>(all.data()), size_ * std::int64_t{sizeof(mine)}});
    const auto other = std::ranges::find_if(all, [&](std::uint64_t its) { return its != mine; });
    if (other == all.end()) return;
    note_failure(fmt::format("the ranks disagree: this one runs {:.300}, and rank {} does not",
                             signature, other - all.begin()));
    raise_failure();
  }

  void start(const Transfer& transfer, Stream) override { started_.push_back(transfer); }

  void join(Stream) override {
    for (const Transfer& transfer : std::exchange(started_, {})) run(transfer);
  }

 private:
  void run(const Transfer& transfer) {
    raise_failure();
    try {
      run_(transfer);
    } catch (const std::exception& error) {
      note_failure(fmt::format("a rank has died, or has not come in time: {}", error.what()));
      raise_failure();
    }
  }

  int size_;
  std::function<void(const Transfer&)> run_;
  std::vector<Transfer> started_;
};

/// Gives kernels realistic values to work on, with no other rank.
class Loopback final : public Transport {
 public:
  explicit Loopback(Device& device) : device_(device) {}

  void compare(const std::string&, bool, Stream) override {}
  void start(const Transfer& transfer, Stream stream) override {
    const std::int64_t bytes = std::min(transfer.sent_bytes, transfer.received_bytes);
    for (std::int64_t done = 0; done < transfer.received_bytes; done += bytes) {
      device_.queue_copy(transfer.received + done, transfer.sent, bytes, stream);
    }
  }
  void join(Stream) override {}

 private:
  Device& device_;
};

}  // namespace

void Transport::note_failure(const std::string& reason) {
  const std::scoped_lock lock(failing);
  if (!failure_.empty()) return;
  failure_ = "dist: " + reason;
  delete std::exchange(unreported, new std::string(failure_));
  has_unreported = true;
}

bool Transport::has_failed() const {
  const std::scoped_lock lock(failing);
  return !failure_.empty();
}

void Transport::raise_failure() const {
  const std::scoped_lock lock(failing);
  if (failure_.empty()) return;
  if (failure_ == *unreported) has_unreported = false;
  throw Error(failure_);
}

void raise_group_failure() {
  if (!has_unreported.load(std::memory_order_relaxed)) return;
  const std::scoped_lock lock(failing);
  if (has_unreported.exchange(false)) throw Error(*unreported);
}

std::shared_ptr<Transport> host_transport(int size, std::function<void(const Transfer&)> run) {
  return std::make_shared<HostTransport>(size, std::move(run));
}

std::shared_ptr<Transport> Ranks::transport(Device* device, bool profiling) const {
  if (!on_host && !on_gpu) {
    if (profiling) return std::make_shared<Loopback>(*device);
    fail(
        "dist: a group's spec has no other ranks: it stands in for one in explain, precompile and "
        "profile");
  }
  if (device == host_routing().device || device == nullptr) {
    if (on_host) return on_host;
    fail("dist: the arrays lie on the CPU, but the group has no back end for it, such as Gloo");
  }
  if (!on_gpu) fail("dist: the arrays lie on a GPU, but the group has no NCCL back end");
  if (device != device_at(gpu))
    fail("dist: the arrays do not lie on the group's GPU, {}", name(gpu));
  return on_gpu;
}

}  // namespace warpfuse::dist
