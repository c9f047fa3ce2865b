// NCCL has no time-out, and trusts all ranks to make the same calls. So a transport's communicator
// is non-blocking, its stream reports to pinned memory, and a thread watches both and can abort.
#include "cuda/nccl.hpp"

#include <atomic>
#include <cstdlib>
#include <set>
#include <thread>

#include "cuda/cuda_device.hpp"
#include "cuda/driver.hpp"
#include "cuda/nccl_library.hpp"
#include "support.hpp"

namespace warpfuse::cuda {
namespace {

using Nccl = NcclLibrary;
using Clock = std::chrono::steady_clock;
using dist::Seconds;
using dist::Transfer;

const Nccl& nccl() {
  static const Nccl& loaded = *new Nccl;
  return loaded;
}

std::string explanation(Nccl::Result result) {
  return fmt::format("{}: {}", nccl().ncclGetErrorString(result), nccl().ncclGetLastError(nullptr));
}

void check_nccl(Nccl::Result result, std::string_view doing) {
  if (result != Nccl::success && result != Nccl::in_progress) {
    fail("dist: NCCL failed while {}: {}", doing, explanation(result));
  }
}

Nccl::Result state_of(Nccl::Comm communicator) {
  Nccl::Result state = Nccl::success;
  const Nccl::Result asked = nccl().ncclCommGetAsyncError(communicator, &state);
  return asked != Nccl::success ? asked : state;
}

/// False if `is_done` has not come true in time.
bool wait_until(const std::function<bool()>& is_done, Seconds timeout) {
  for (const auto start = Clock::now(); !is_done();) {
    const Seconds waited = Clock::now() - start;
    if (waited > timeout) return false;
    // Most waits are for NCCL's own thread to launch a kernel.
    if (waited.count() > 1e-3) std::this_thread::sleep_for(Seconds(1e-4));
    std::this_thread::yield();
  }
  return true;
}

Nccl::Type type_for_sums(DType dtype) {
  switch (dtype) {
    case int32: return Nccl::i32;
    case int64: return Nccl::i64;
    case float16: return Nccl::f16;
    case bfloat16: return Nccl::bf16;
    case float32: return Nccl::f32;
    case float64: return Nccl::f64;
    default: return Nccl::u8;  // which wraps as int8 does
  }
}

class NcclTransport;

struct OpenTransports {
  std::mutex mutex;
  std::set<NcclTransport*> all;
};
OpenTransports& open_transports() {
  static auto& transports = *new OpenTransports;
  return transports;
}

class NcclTransport final : public dist::Transport {
 public:
  NcclTransport(int rank, int size, Location gpu, Seconds timeout)
      : rank_(rank),
        size_(size),
        timeout_(timeout),
        device_(device(gpu.device)),
        context_(context_of(gpu.device)),
        stream_(device_.new_stream()),
        signatures_(device_.allocate_unordered(sizeof(std::uint64_t))),
        pinned_(device_.allocate_pinned(sizeof(Status))),
        status_(*new (pinned_.get()) Status) {}
  NcclTransport(const NcclTransport&) = delete;

  ~NcclTransport() override {
    if (forked_after_start()) return;
    {
      const std::scoped_lock lock(open_transports().mutex);
      open_transports().all.erase(this);
    }
    close();
    driver().cuStreamDestroy(stream_);
  }

  void open(const dist::UniqueId& id) {
    const ContextScope scope(context_);
    Nccl::NonBlocking config;
    const Nccl::Result begun =
        nccl().ncclCommInitRankConfig(&communicator_, size_, id, rank_, &config);
    complete(begun, "joining the other ranks");
    watchdog_ = std::jthread([this](const std::stop_token& stop) {
      try {
        for (; !stop.stop_requested(); std::this_thread::sleep_for(Seconds(0.01))) inspect();
      } catch (const Error& error) {
        note_failure(error.what());
      }
    });
    const std::scoped_lock lock(open_transports().mutex);
    open_transports().all.insert(this);
  }

  /// Each call's signature is mixed into all later ones, so a difference cannot be overwritten
  /// before it is seen. The maximum of a word and of its complement shows whether all are equal.
  void compare(const std::string& signature, bool waits, Stream stream) override {
    history_ = std::hash<std::string>()(signature) + history_ * 1000003;
    const auto word = static_cast<std::uint32_t>(history_ ^ history_ >> 32);
    const ContextScope scope(context_);
    begin(stream);
    void* both = signatures_.get();
    write(both, std::uint64_t{word} << 32 | ~word);
    launch([&] {
      return nccl().ncclAllReduce(both, both, 2, Nccl::u32, Nccl::max, communicator_, stream_);
    });
    device_.queue_copy(&status_.signatures, both, sizeof(status_.signatures), stream_);
    write(&status_.activity, idle);
    if (!waits || device_.capturing(stream)) return;
    wait_until([&] { return has_failed() || is_idle(); }, Seconds::max());  // the watchdog times it
    inspect(fmt::format("this one runs {:.300}", signature));
    raise_failure();
  }

  void start(const Transfer& transfer, Stream stream) override {
    const ContextScope scope(context_);
    begin(stream);
    launch([&] { return queue(transfer); });
    write(&status_.activity, idle);
  }

  void join(Stream stream) override {
    if (std::exchange(is_ahead_, false)) device_.queue_wait(device_.record(stream_), stream);
  }

  void inspect(std::string_view detail = "a recent call had other collectives or shapes") {
    const std::scoped_lock lock(mutex_);
    if (communicator_ == nullptr) return;
    const std::uint64_t both = std::atomic_ref(status_.signatures).load();
    // The stream may be busy each time that we look, and yet be getting on.
    std::uint64_t activity = busy;
    std::atomic_ref(status_.activity).compare_exchange_strong(activity, seen_busy);
    if (activity != seen_busy) last_progress_ = Clock::now();

    const Nccl::Result state = state_of(communicator_);
    if (static_cast<std::uint32_t>(both >> 32) != static_cast<std::uint32_t>(~both)) {
      abort(fmt::format("the ranks disagree: {}", detail));
    } else if (state != Nccl::success && state != Nccl::in_progress) {
      abort(fmt::format("a rank has died or failed: {}", explanation(state)));
    } else if (Clock::now() - last_progress_ > timeout_) {
      abort(late("in a collective"));
    }
  }

  /// Lets queued transfers reach the other ranks first. A captured graph may still use it all.
  void close() noexcept try {
    const ContextScope scope(context_);
    const OutsideCapture outside;
    if (watchdog_.joinable()) wait_until([&] { return has_failed() || is_idle(); }, timeout_);
    watchdog_ = {};
    const std::scoped_lock lock(mutex_);
    const Nccl::Comm closing = std::exchange(communicator_, nullptr);
    if (closing == nullptr || captured_) return;
    nccl().ncclCommFinalize(closing);
    wait_until([&] { return state_of(closing) != Nccl::in_progress; },
               std::min(timeout_, Seconds(10)));
    (state_of(closing) == Nccl::success ? nccl().ncclCommDestroy : nccl().ncclCommAbort)(closing);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): CUDA has ended, and taken it along
  }

 private:
  static constexpr std::uint64_t idle = 0, busy = 1, seen_busy = 2;
  /// The stream writes these, a whole word at a time.
  struct Status {
    std::uint64_t activity = idle;
    std::uint64_t signatures = 0xffffffff;
  };

  void write(void* address, std::uint64_t word) const {
    check(driver().cuStreamWriteValue64(stream_, reinterpret_cast<CUdeviceptr>(address), word, 0),
          "marking a collective");
  }
  bool is_idle() const {
    const OutsideCapture outside;
    return driver().cuStreamQuery(stream_) != CUDA_ERROR_NOT_READY;
  }

  void begin(Stream stream) {
    raise_failure();
    if (!captured_ && device_.capturing(stream)) captured_ = shared_from_this();
    device_.queue_wait(device_.record(stream), stream_);
    is_ahead_ = true;
    write(&status_.activity, busy);
  }

  Nccl::Result queue(const Transfer& transfer) const {
    const auto& [exchange, by, dtype, sent, sent_bytes, received, received_bytes] = transfer;
    const std::size_t count = received_bytes / itemsize(dtype);
    const Nccl::Type type = type_for_sums(dtype);
    if (exchange == Exchange::all_reduce)
      return nccl().ncclAllReduce(sent, received, count, type, Nccl::sum, communicator_, stream_);
    if (exchange == Exchange::reduce_scatter)
      return nccl().ncclReduceScatter(sent, received, count, type, Nccl::sum, communicator_,
                                      stream_);
    if (exchange == Exchange::all_gather)
      return nccl().ncclAllGather(sent, received, sent_bytes, Nccl::u8, communicator_, stream_);

    // A group's end reports the errors of the calls in it.
    nccl().ncclGroupStart();
    const bool shifts = exchange == Exchange::shift;
    const int shares = shifts ? 1 : size_;
    const std::int64_t bytes = sent_bytes / shares;
    for (int i = 0; i < shares; ++i) {
      const int to = shifts ? (rank_ + by) % size_ : i,
                from = shifts ? (rank_ + size_ - by) % size_ : i;
      nccl().ncclSend(transfer.sent + i * bytes, bytes, Nccl::u8, to, communicator_, stream_);
      nccl().ncclRecv(transfer.received + i * bytes, bytes, Nccl::u8, from, communicator_, stream_);
    }
    return nccl().ncclGroupEnd();
  }

  void launch(const std::function<Nccl::Result()>& call) {
    std::unique_lock lock(mutex_);
    raise_failure();
    if (communicator_ == nullptr) fail("dist: the group is closed, since the program is ending");
    const Nccl::Result begun = call();
    lock.unlock();
    complete(begun, "starting a collective");
  }

  /// A non-blocking call has queued its kernel only when the communicator is no longer in progress.
  void complete(Nccl::Result state, std::string_view doing) {
    const auto is_over = [&] {
      const std::scoped_lock lock(mutex_);
      if (communicator_ != nullptr && state == Nccl::in_progress) state = state_of(communicator_);
      return communicator_ == nullptr || state != Nccl::in_progress;
    };
    if (state == Nccl::success) state = Nccl::in_progress;  // only the communicator's word counts
    const bool in_time = wait_until(is_over, timeout_);
    if (state != Nccl::success) {
      const std::scoped_lock lock(mutex_);
      abort(in_time
                ? fmt::format("a rank has died or failed while {}: {}", doing, explanation(state))
                : late(fmt::format("while {}", doing)));
    }
    raise_failure();
  }

  std::string late(std::string_view where) const {
    return fmt::format("a rank has died, or has not come within {} s, {}", timeout_.count(), where);
  }

  /// With the mutex held. This ends the kernels that are waiting, whose results are then garbage.
  void abort(const std::string& reason) {
    note_failure(reason);
    if (communicator_ == nullptr) return;
    const ContextScope scope(context_);
    const OutsideCapture outside;
    nccl().ncclCommAbort(std::exchange(communicator_, nullptr));
  }

  int rank_, size_;
  Seconds timeout_;
  Device& device_;
  CUcontext context_;
  Stream stream_;
  std::shared_ptr<void> signatures_, pinned_;
  Status& status_;
  std::uint64_t history_ = 0;
  bool is_ahead_ = false;                // the stream has work that none has joined
  std::shared_ptr<Transport> captured_;  // itself, once a CUDA graph may use it at any time

  std::mutex mutex_;  // guards the next two
  Nccl::Comm communicator_ = nullptr;
  Clock::time_point last_progress_ = Clock::now();
  std::jthread watchdog_;
};

void for_each_transport(const std::function<void(NcclTransport&)>& work) {
  if (forked_after_start()) return;
  const std::scoped_lock lock(open_transports().mutex);
  for (NcclTransport* transport : open_transports().all) work(*transport);
}

void check_timeout(Seconds timeout) {
  if (!(timeout.count() > 0))
    fail("dist: the time-out is {} s, and must be positive", timeout.count());
}

}  // namespace

void require_nccl() {
  nccl();
  if (std::strtol(environment("NCCL_COMM_BLOCKING").c_str(), nullptr, 0) == 1) {
    fail(
        "dist: NCCL_COMM_BLOCKING=1 makes every communicator blocking, so a group could not time "
        "out: unset it, in the environment and in nccl.conf");
  }
}

dist::UniqueId nccl_unique_id() {
  require_nccl();
  dist::UniqueId id{};
  check_nccl(nccl().ncclGetUniqueId(&id), "making an id");
  return id;
}

Membership agree_on_id(ncclComm* communicator, Seconds timeout) {
  check_timeout(timeout);
  require_nccl();
  constexpr std::string_view doing = "sending an id over the communicator";
  Membership found{};
  int index = 0;
  check_nccl(nccl().ncclCommUserRank(communicator, &found.rank), doing);
  check_nccl(nccl().ncclCommCount(communicator, &found.size), doing);
  check_nccl(nccl().ncclCommCuDevice(communicator, &index), doing);
  found.gpu = Location::cuda(index);
  if (found.rank == 0) found.id = nccl_unique_id();

  Device& gpu = device(index);
  const ContextScope scope(context_of(index));
  const std::shared_ptr<void> id = gpu.allocate_unordered(sizeof(found.id));
  gpu.copy(id.get(), found.id.data(), sizeof(found.id));
  Stream stream = gpu.new_stream();
  check_nccl(
      nccl().ncclBroadcast(id.get(), id.get(), sizeof(found.id), Nccl::u8, 0, communicator, stream),
      doing);
  const auto has_arrived = [&] {
    return state_of(communicator) != Nccl::in_progress &&
           driver().cuStreamQuery(stream) != CUDA_ERROR_NOT_READY;
  };
  if (!wait_until(has_arrived, timeout)) {
    new std::shared_ptr<void>(id);  // NOLINT(bugprone-unused-return-value): freeing it would wait
    fail("dist: a rank has not come within {} s, while {}", timeout.count(), doing);
  }
  driver().cuStreamDestroy(stream);
  check_nccl(state_of(communicator), doing);
  gpu.copy(found.id.data(), id.get(), sizeof(found.id));
  return found;
}

std::shared_ptr<dist::Transport> nccl_transport(const dist::UniqueId& id, int rank, int size,
                                                Location gpu, Seconds timeout) {
  check_timeout(timeout);
  require_nccl();
  const auto transport = std::make_shared<NcclTransport>(rank, size, gpu, timeout);
  transport->open(id);
  require_nccl();  // NCCL has now copied the settings of its files into the environment
  // Registered after NCCL's own handlers, so that it runs before them.
  static const int closes = std::atexit([] { for_each_transport(&NcclTransport::close); });
  static_cast<void>(closes);
  return transport;
}

void inspect_transports() {
  for_each_transport([](NcclTransport& transport) { transport.inspect(); });
}

}  // namespace warpfuse::cuda
