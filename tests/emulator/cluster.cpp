#include "emulator/cluster.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <random>

#include <cmath>
#include "emulator/ordering.hpp"
#include "emulator/scheduler.hpp"
#include "emulator/shared_memory.hpp"
#include "emulator/tensor_units.hpp"
#include "emulator/violation.hpp"

namespace warpfuse::emulator {
namespace {

constexpr int warp_size = 32;
constexpr int named_barriers = 16;
constexpr int max_mbarrier_count = (1 << 20) - 1;  // of arrivals, and of bytes

/// Something asynchronous. Its accesses are checked at the start, and made when it is waited for.
struct Operation {
  Event event;
  std::function<void()> effect;
};

/// Every kind is this. Hardware forgets the threads that have exited; here they cause a deadlock.
struct Barrier : Timeline {
  int expected = 0;
  int arrived = 0;
  int bytes = 0;  // expected, less those sent
  std::vector<int> waiters;
  std::vector<Operation> in_flight, landed;  // in this phase, and in the one before
};

struct Mbarrier : Barrier {
  Event initialized, published;
};

struct Warp {
  Barrier shuffle, sync, instruction;
  std::array<LaneMatrices, warp_size> matrices;
  std::array<LaneProduct, warp_size> fragments{};
  WarpProduct gathering;
  std::array<std::array<std::array<double, 3>, warp_size>, 2> doubles{};  // by turn, then by lane
  bool fenced = false;
  std::vector<Operation> uncommitted;
  std::deque<std::vector<Operation>> groups;  // of products, the oldest first
};

struct Block {
  std::map<int, Warp> warps;
  std::map<int, Barrier> named;
  std::map<int, Mbarrier> mbarriers;  // by offset
  std::vector<Event> visits;          // which it must outlast
  Timeline exit;
  int exited = 0;
};

struct Thread {
  int id = 0;  // in the cluster
  int rank = 0;
  bool exited = false;
  const Barrier* waits_at = nullptr;
  int cluster_phase = -1;             // that it has arrived at, and not yet waited for
  std::array<unsigned, 2> offered{};  // in alternate shuffles, since a lane may run one ahead
  std::vector<Operation> copies;
  std::vector<std::vector<Operation>> batches;  // of earlier copies
};

class Cluster final : public Machine {
 public:
  Cluster(const Entry& entry, const Launch& launch, const void* arguments,
          const GlobalMemory& global, std::minstd_rand& random)
      : global_(global),
        random_(random),
        ordering_(launch.cluster, launch.threads),
        shared_(launch.cluster, launch.shared_bytes, ordering_),
        blocks_(launch.cluster),
        threads_(launch.cluster * launch.threads),
        scheduler_(size(), [this, &entry, arguments](int id) {
          enter(threads_[id]);
          entry.run(arguments);
          exit();
        }) {
    block_threads = launch.threads;
    for (int id = 0; id < size(); ++id) threads_[id] = {id, id / block_threads};
  }

  void run(std::int64_t first_block) {
    reset(first_block);
    try {
      in_random_order(size(), [&](int id) { scheduler_.wake(id); });
      scheduler_.run();
      const auto stuck = std::ranges::find(threads_, false, &Thread::exited);
      if (stuck == threads_.end()) return;
      scheduler_.wake(stuck->id);  // to report the deadlock from where it waits
      scheduler_.run();
    } catch (Violation& violation) {
      violation.message =
          fmt::format("thread {} of block {} {}", thread_index, block_index, violation.message);
      throw;
    }
  }

  // ---- Memory

  void check(Access access, const void* address, int bytes, int alignment) override {
    check({access, static_cast<const char*>(address), bytes, alignment}, ordering_.now(self_->id));
  }

  unsigned shared_address(const void* pointer) override {
    if (!shared_.holds(pointer) || shared_.rank_of(pointer) != self_->rank) {
      violate("takes {} for an address in its block's shared memory", pointer);
    }
    return shared_.offset_of(pointer);
  }

  void copy_async(void* to, const void* from, int bytes, int wanted) override {
    if (wanted > 0) global_.check({Access::read, static_cast<const char*>(from), wanted, bytes});
    self_->copies.push_back(
        start("an async copy", {{Access::write, in_block(to, self_->rank), bytes, bytes}}, [=] {
          std::memset(to, 0, bytes);
          std::copy_n(static_cast<const char*>(from), wanted, static_cast<char*>(to));
        }));
  }

  void add_async(float* to, const float* from, int bytes) override {
    global_.check({Access::atomic, reinterpret_cast<const char*>(to), bytes, 16});
    self_->copies.push_back(
        start("a TMA addition", {{Access::read, reinterpret_cast<const char*>(from), bytes, 16}},
              [=] { std::transform(from, from + bytes / 4, to, to, std::plus<>()); }));
  }

  void commit_copies() override { self_->batches.push_back(std::exchange(self_->copies, {})); }

  void wait_for_copy_groups(int pending) override {
    for (auto& batches = self_->batches; std::ssize(batches) > pending;
         batches.erase(batches.begin())) {
      for (const Operation& copy : batches.front()) ordering_.finish(copy.event);
      take_effect(batches.front());
    }
  }

  void send_word(void* to, unsigned word, void* barrier, int rank) override {
    Mbarrier& target = mbarrier(barrier, rank);
    char* place = in_block(to, rank);
    signal(target, rank, sizeof word,
           start("an async store", {{Access::write, place, sizeof word, sizeof word}},
                 [=] { std::memcpy(place, &word, sizeof word); }));
  }

  // ---- Warps, blocks and the cluster

  unsigned shuffle_xor(unsigned word, int distance) override {
    if (distance < 0 || distance >= warp_size) violate("shuffles over a distance of {}", distance);
    const int lane = thread_index % warp_size;
    Barrier& barrier = warp().shuffle;
    const int turn = barrier.phase() & 1;
    self_->offered[turn] = word;
    meet(barrier, warp_size, Order::execution);  // PTX promises no memory order
    return threads_[self_->id - lane + (lane ^ distance)].offered[turn];
  }

  unsigned vote(bool condition) override {
    const int turn = warp().shuffle.phase() & 1;
    shuffle_xor(condition ? 1 : 0, 0);
    const Thread* lanes = self_ - thread_index % warp_size;
    unsigned votes = 0;
    for (int lane = 0; lane < warp_size; ++lane) votes |= lanes[lane].offered[turn] << lane;
    return votes;
  }

  void sync_warp() override { meet(warp().sync, warp_size, Order::memory); }

  void sync_named(int name, int threads, bool waits) override {
    if (name < 0 || name >= named_barriers || threads < 1 || threads > block_threads ||
        (threads % warp_size != 0 && threads != block_threads)) {
      violate("asks for block barrier {} among {} threads", name, threads);
    }
    if (!waits) meet(warp().sync, warp_size, Order::execution);  // a warp arrives as one
    Barrier& barrier = block().named[name];
    if (barrier.arrived > 0 && barrier.expected != threads) {
      violate("expects {} threads at block barrier {}, where others expect {}", threads, name,
              barrier.expected);
    }
    if (waits) return meet(barrier, threads, Order::memory);
    barrier.expected = threads;
    arrive_at(barrier, Order::memory);
  }

  void cluster_arrive() override {
    if (self_->cluster_phase >= 0) violate("arrives at the cluster barrier twice in a row");
    self_->cluster_phase = cluster_barrier_.phase();
    arrive_at(cluster_barrier_, Order::execution);
  }

  void cluster_wait() override {
    if (self_->cluster_phase < 0) violate("waits at the cluster barrier without arriving");
    wait_at(cluster_barrier_, std::exchange(self_->cluster_phase, -1) & 1);
  }

  // ---- Mbarriers

  void initialize(void* barrier, int arrivals) override {
    if (arrivals < 1 || arrivals > max_mbarrier_count) {
      violate("initializes an mbarrier for {} arrivals", arrivals);
    }
    // An operation that is never finished keeps all other accesses off these bytes.
    start("an mbarrier set up", {{Access::write, in_block(barrier, self_->rank), 8, 8}}, {});
    Mbarrier& made = block().mbarriers[shared_address(barrier)];
    made.expected = arrivals;
    made.initialized = ordering_.now(self_->id);
  }

  void publish_barriers() override {
    for (auto& [offset, barrier] : block().mbarriers) {
      if (barrier.published.thread < 0 &&
          ordering_.precedes(barrier.initialized, self_->id, Order::memory)) {
        barrier.published = ordering_.now(self_->id);
      }
    }
  }

  void arrive(void* barrier, int rank, int bytes) override {
    Mbarrier& target = mbarrier(barrier, rank);
    if (target.arrived == target.expected) violate("is one arrival too many at {}", name(target));
    if (bytes < 0) violate("expects {} bytes at {}", bytes, name(target));
    count_bytes(target, bytes);
    if (rank != self_->rank) visit(rank, ordering_.now(self_->id));
    arrive_at(target, Order::memory);
  }

  void wait_for_phase(void* barrier, int parity) override {
    if (parity != 0 && parity != 1) violate("waits for a phase of parity {}", parity);
    wait_at(mbarrier(barrier, self_->rank), parity);
  }

  // ---- Tensor copies and products

  void tma_load(void* to, const void* map, const int* corner, int pixel_axes, void* barrier,
                int ranks) override {
    const auto& encoded = *static_cast<const EncodedMap*>(map);
    const int offset = static_cast<int>(shared_address(to));
    const std::vector<char> box = encoded.read_box(corner, pixel_axes, offset, global_);
    for (int rank = 0; ranks >> rank != 0; ++rank) {
      if ((ranks >> rank & 1) == 0) continue;
      char* place = in_block(to, rank);
      Mbarrier& target = mbarrier(barrier, rank);
      signal(target, rank, encoded.box_bytes(),
             start("a tensor copy", {{Access::write, place, encoded.box_bytes(), 128}},
                   [=] { std::ranges::copy(box, place); }));
    }
  }

  void wgmma_fence() override {
    as_warp([](Warp& own) { own.fenced = true; });
  }

  void multiply(const Product& product) override {
    warp().gathering.lanes[thread_index % warp_size] = product;
    as_warp([&](Warp& own) {
      if (!own.fenced) violate("starts a product with no wgmma_fence() since its last wait");
      own.gathering.shared_memory = shared_memory;
      own.gathering.warp = thread_index / warp_size % 4;
      own.uncommitted.push_back(start("a product", own.gathering.touches(),
                                      [whole = own.gathering] { whole.compute(); }));
    });
  }

  void wgmma_commit() override {
    as_warp([](Warp& own) { own.groups.push_back(std::exchange(own.uncommitted, {})); });
  }

  void wgmma_wait(int pending) override {
    as_warp([&](Warp& own) {
      own.fenced = false;
      for (; std::ssize(own.groups) > pending; own.groups.pop_front()) {
        for (const Operation& product : own.groups.front()) ordering_.finish(product.event);
        take_effect(own.groups.front());
      }
    });
  }

  void load_matrices(unsigned* words, const char* row, bool transposed) override {
    check(Access::read, row, 16, 16);
    Warp& own = warp();
    LaneMatrices& lane = own.matrices.at(thread_index % warp_size);
    lane.words = words;
    std::memcpy(lane.row.data(), row, 16);
    as_one_instruction(own.instruction, [&] { spread_matrices(own.matrices, transposed); });
  }

  void multiply_fragments(const LaneProduct& product) override {
    Warp& own = warp();
    own.fragments.at(thread_index % warp_size) = product;
    as_one_instruction(own.instruction, [&] { add_fragments(own.fragments); });
  }

  void multiply_doubles(double* sums, double upper, double lower, double column) override {
    const int lane = thread_index % warp_size;
    auto& lanes = warp().doubles.at(warp().shuffle.phase() & 1);
    lanes.at(lane) = {upper, lower, column};
    meet(warp().shuffle, warp_size, Order::execution);
    for (int i = 0; i < 16; ++i) {
      const int e = i / 4, k = i % 4;
      sums[e] = std::fma(lanes.at(lane / 4 * 4 + k).at(e / 2),
                         lanes.at((lane % 4 * 2 + e % 2) * 4 + k)[2], sums[e]);
    }
  }

  void trap(const char* reason) override { violate("{}", reason); }

 private:
  // ---- Threads

  int size() const { return static_cast<int>(threads_.size()); }
  Block& block() { return blocks_[self_->rank]; }
  Warp& warp() { return block().warps[thread_index / warp_size]; }

  /// All lanes call this, and the first acts for them.
  void as_warp(auto act) {
    meet(warp().sync, warp_size, Order::execution);
    if (thread_index % warp_size == 0) act(warp());
    meet(warp().sync, warp_size, Order::execution);
  }

  /// The last lane to come acts for all. It orders nothing, which is quick, and hides no race.
  void as_one_instruction(Barrier& barrier, auto act) {
    barrier.expected = warp_size;
    if (++barrier.arrived < warp_size) return suspend_at(barrier);
    act();
    for (const int id : barrier.waiters) threads_[id].waits_at = nullptr, scheduler_.wake(id);
    barrier.waiters.clear();
    barrier.arrived = 0;
  }

  void reset(std::int64_t first_block) {
    ordering_.reset(first_block);
    shared_.reset();
    cluster_barrier_ = {};
    cluster_barrier_.expected = size();
    std::ranges::fill(blocks_, Block{});
    for (Thread& thread : threads_) {
      thread.exited = false;
      thread.cluster_phase = -1;
    }
  }

  void enter(Thread& thread) {
    self_ = &thread;
    thread_index = thread.id - thread.rank * block_threads;
    block_index = ordering_.block_number(thread.rank);
    block_rank = thread.rank;
    shared_memory = shared_.start(thread.rank);
  }

  /// A block lives until its last thread exits, so any of them may be the one to outlast a visit.
  void exit() {
    if (!self_->copies.empty() || !std::ranges::all_of(self_->batches, std::ranges::empty))
      violate("exits without waiting for its async copies");
    if (!warp().groups.empty() || !warp().uncommitted.empty()) {
      violate("exits without waiting for its products");
    }
    self_->exited = true;
    Block& own = block();
    ++own.exited;
    if (own.visits.empty()) return;
    ordering_.arrive(self_->id, own.exit, Order::execution);
    if (own.exited < block_threads) return;
    Ordering::end_phase(own.exit);
    ordering_.pass(self_->id, own.exit);
    for (const Event visit : own.visits) {
      if (ordering_.precedes(visit, self_->id, Order::execution)) continue;
      violate("ends its block, which may have exited before {} reaches it",
              ordering_.describe(visit, "an arrival"));
    }
  }

  void visit(int rank, Event event) {
    if (blocks_[rank].exited == block_threads) {
      violate("reaches into block {}, which has exited", ordering_.block_number(rank));
    }
    blocks_[rank].visits.push_back(event);
  }

  /// Flipping random bits of the numbers mixes the warps and the lanes, but keeps each warp
  /// together, which is kind to the cache.
  void in_random_order(int count, auto act) {
    const int span = std::bit_ceil<unsigned>(count);
    const int flips = random_() >> 8 & (span - 1);
    for (int i = 0; i < span; ++i) {
      if ((i ^ flips) < count) act(i ^ flips);
    }
  }

  // ---- Accesses and asynchronous operations

  void check(const Touch& touch, Event by) {
    shared_.holds(touch.address) ? shared_.check(touch, by) : global_.check(touch);
  }

  char* in_block(const void* pointer, int rank) {
    if (rank < 0 || rank >= std::ssize(blocks_)) {
      violate("asks for rank {} in a cluster of {}", rank, blocks_.size());
    }
    return shared_.start(rank) + static_cast<int>(shared_address(pointer));
  }

  /// The caller keeps the result for a wait in this thread, or gives it to `signal`.
  Operation start(const char* name, const std::vector<Touch>& touches,
                  std::function<void()> effect) {
    const Event event = ordering_.start(self_->id, name);
    for (const Touch& touch : touches) check(touch, event);
    return {event, std::move(effect)};
  }

  /// Counts the operation's bytes on a barrier in block `rank`, and ends it with the phase.
  void signal(Mbarrier& barrier, int rank, int bytes, Operation operation) {
    count_bytes(barrier, -bytes);
    visit(rank, operation.event);
    ordering_.finish_with(operation.event, barrier);
    barrier.in_flight.push_back(std::move(operation));
    end_phase_if_due(barrier);
  }

  static void take_effect(std::vector<Operation>& operations) {
    for (const Operation& operation : operations) operation.effect();
    operations.clear();
  }

  // ---- Barriers of every kind

  void meet(Barrier& barrier, int threads, Order order) {
    const int parity = barrier.phase() & 1;
    barrier.expected = threads;
    arrive_at(barrier, order);
    wait_at(barrier, parity);
  }

  void arrive_at(Barrier& barrier, Order order) {
    ordering_.arrive(self_->id, barrier, order);
    ++barrier.arrived;
    end_phase_if_due(barrier);
  }

  void end_phase_if_due(Barrier& barrier) {
    if (barrier.arrived < barrier.expected || barrier.bytes != 0) return;
    Ordering::end_phase(barrier);
    barrier.arrived = 0;
    std::swap(barrier.landed, barrier.in_flight);
    in_random_order(static_cast<int>(barrier.waiters.size()), [&](int i) {
      const int id = barrier.waiters[i];
      pass(id, barrier);
      threads_[id].waits_at = nullptr;
      scheduler_.wake(id);
    });
    barrier.waiters.clear();
  }

  void wait_at(Barrier& barrier, int parity) {
    (barrier.phase() & 1) != parity ? pass(self_->id, barrier) : suspend_at(barrier);
  }

  void suspend_at(Barrier& barrier) {
    Thread& self = *self_;
    barrier.waiters.push_back(self.id);
    self.waits_at = &barrier;
    scheduler_.suspend();
    enter(self);
    if (self.waits_at != nullptr) violate("is in a deadlock:{}", describe_threads());
  }

  void pass(int id, Barrier& barrier) {
    take_effect(barrier.landed);
    ordering_.pass(id, barrier);
  }

  /// Throws unless the running thread is sure to find it initialized.
  Mbarrier& mbarrier(const void* pointer, int rank) {
    const char* place = in_block(pointer, rank);
    const auto found = blocks_[rank].mbarriers.find(shared_.offset_of(place));
    if (found != blocks_[rank].mbarriers.end()) {
      Mbarrier& barrier = found->second;
      if (ordering_.precedes(barrier.initialized, self_->id, Order::memory) ||
          (barrier.published.thread >= 0 &&
           ordering_.precedes(barrier.published, self_->id, Order::execution))) {
        return barrier;
      }
    }
    violate("uses the mbarrier at {}, which may not be initialized and published yet",
            shared_.describe(place));
  }

  /// Every arrival and signal comes through here, and must be sure which phase it counts in.
  void count_bytes(Mbarrier& barrier, int bytes) {
    if (!ordering_.is_up_to_date(self_->id, barrier)) {
      violate("counts towards phase {} of {}, though phase {} may not have ended", barrier.phase(),
              name(barrier), barrier.phase() - 1);
    }
    barrier.bytes += bytes;
    if (std::abs(barrier.bytes) > max_mbarrier_count) {
      violate("overflows the byte count of {}", name(barrier));
    }
  }

  // ---- Messages

  std::string name(const Barrier& barrier) const {
    for (int rank = 0; rank < std::ssize(blocks_); ++rank) {
      for (const auto& [number, warp] : blocks_[rank].warps) {
        if (&barrier == &warp.shuffle) return fmt::format("the shuffles of warp {}", number);
        if (&barrier == &warp.instruction) return fmt::format("an instruction of warp {}", number);
        if (&barrier == &warp.sync) return fmt::format("the barrier of warp {}", number);
      }
      for (const auto& [number, named] : blocks_[rank].named) {
        if (&barrier == &named) return fmt::format("block barrier {}", number);
      }
      for (const auto& [offset, own] : blocks_[rank].mbarriers) {
        if (&barrier == &own) {
          return "the mbarrier at " + shared_.describe(shared_.start(rank) + offset);
        }
      }
    }
    return "the cluster barrier";
  }

  std::string describe_wait(const Barrier& barrier) const {
    return fmt::format("wait for phase {} of {}, which has {} of {} arrivals{}", barrier.phase(),
                       name(barrier), barrier.arrived, barrier.expected,
                       barrier.bytes == 0 ? ""
                                          : fmt::format(" and {} bytes too {}", abs(barrier.bytes),
                                                        barrier.bytes > 0 ? "few" : "many"));
  }

  /// A line for each run of threads that wait together.
  std::string describe_threads() const {
    std::string lines;
    for (auto first = threads_.begin(); first != threads_.end();) {
      const auto end = std::find_if(first, threads_.end(), [&](const Thread& thread) {
        return thread.waits_at != first->waits_at || thread.rank != first->rank;
      });
      lines += fmt::format("\n  threads {}-{} of block {} {}", first->id % block_threads,
                           end[-1].id % block_threads, ordering_.block_number(first->rank),
                           first->exited ? "have exited" : describe_wait(*first->waits_at));
      first = end;
    }
    return lines;
  }

  const GlobalMemory& global_;
  std::minstd_rand& random_;
  Ordering ordering_;
  SharedMemory shared_;
  Barrier cluster_barrier_;
  std::vector<Block> blocks_;
  std::vector<Thread> threads_;
  Thread* self_ = nullptr;
  Scheduler scheduler_;
};

}  // namespace

void run_clusters(const Entry& entry, const Launch& launch, const void* arguments,
                  const GlobalMemory& global, std::uint32_t seed) {
  static std::mutex one_launch;  // launches share the stacks and the shared memory
  const std::scoped_lock lock(one_launch);

  std::seed_seq seeds{seed};
  std::minstd_rand random(seeds);
  std::vector<int> order(launch.blocks / launch.cluster);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);

  Cluster cluster(entry, launch, arguments, global, random);
  *entry.machine = &cluster;
  for (const int number : order) cluster.run(number * launch.cluster);
}

}  // namespace warpfuse::emulator
