#include "chunked/pipeline.hpp"

#include <array>

#include "chunked/copier.hpp"
#include "process/interruption.hpp"
#include "runtime/faults.hpp"
#include "runtime/location.hpp"

namespace warpfuse::chunks {
namespace {

constexpr std::int64_t max_kept_pinned_bytes = std::int64_t{1} << 30;

/// Streams and pinned memory. Pinning is far slower than copying, so these outlive a call.
struct Staging {
  Stream upload = nullptr, compute = nullptr, download = nullptr;
  std::shared_ptr<void> pinned;
  std::int64_t pinned_bytes = 0;
};

/// For the use of one call, until the pointer is dropped.
std::shared_ptr<Staging> borrow_staging(Device* device, std::int64_t bytes) {
  if (device == nullptr) return std::make_shared<Staging>();
  static constinit std::mutex mutex;
  static auto& idle = *new std::multimap<Device*, Staging*>;
  std::unique_lock lock(mutex);
  const auto found = idle.extract(device);
  lock.unlock();
  std::shared_ptr<Staging> staging(
      found ? found.mapped()
            : new Staging{device->new_stream(), device->new_stream(), device->new_stream()},
      [device](Staging* used) {
        if (used->pinned_bytes > max_kept_pinned_bytes) {
          used->pinned = nullptr;
          used->pinned_bytes = 0;
        }
        const std::scoped_lock returning(mutex);
        idle.emplace(device, used);
      });
  if (staging->pinned_bytes < bytes) {
    staging->pinned = device->allocate_pinned(bytes);
    staging->pinned_bytes = bytes;
  }
  return staging;
}

class Pipeline {
 public:
  Pipeline(const Schedule& schedule, std::span<const LoadedPlan> plans, Location location,
           const Call& call)
      : schedule_(schedule),
        plans_(plans),
        call_(call),
        location_(location),
        device_(device_at(location)),
        staging_(borrow_staging(device_, schedule.slots * schedule.slot_bytes())),
        memory_(allocate(std::max<std::int64_t>(schedule.device_bytes(), 1), location,
                         {.stream = staging_->compute, .allocator = call.options.allocator})),
        copier_(schedule.slot_bytes()) {}

  void run(const Progress& progress) {
    wait_for_compute();  // the memory was allocated in that stream's order
    for (const auto& [region, offset] : schedule_.resident) {
      if (!region.is_total) copy_now(Direction::pack, region, on_device(offset));
    }

    // Each stage is started a turn before it is awaited, so neither threads nor streams run dry.
    // A chunk is packed in the turn after its slot's last download was seen to end.
    const auto count = std::ssize(schedule_.chunks);
    const auto exists = [&](std::int64_t chunk) { return chunk >= 0 && chunk < count; };
    for (std::int64_t turn = 0; turn <= count + chunks_in_flight; ++turn) {
      const std::int64_t packed = turn - 1;
      const std::int64_t unpacked = packed - chunks_in_flight;  // from the same slot
      const std::int64_t downloaded = packed - chunks_read_ahead;
      check_interruption();
      if (exists(turn)) start_packing(turn);
      if (exists(unpacked)) copier_.wait(slot(unpacked).unpacked);
      if (exists(packed)) queue_on_device(packed);
      if (exists(downloaded)) start_unpacking(downloaded);
      if (exists(unpacked) && progress) progress(unpacked + 1, count);
    }

    std::byte* results = slots_on_device();
    compute(schedule_.ending, nullptr, results);
    wait_for_compute();
    for (const Region& write : schedule_.ending.binding.writes) {
      copy_now(Direction::unpack, write, take(results, write));
    }
  }

  /// Waits for what is in flight, and forgets the faults that it meets.
  void abandon() {
    if (device_ == nullptr) return;
    try {
      device_->synchronize(staging_->upload);
      device_->synchronize(staging_->download);
      wait_for_compute();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first failure is the one to raise
    }
  }

 private:
  struct Slot {
    Copier::Ticket packed = 0;
    Device::Event downloaded;
    Copier::Ticket unpacked = 0;
  };
  Slot& slot(std::int64_t chunk) { return slots_[chunk % chunks_in_flight]; }

  std::byte* on_device(std::int64_t offset) const {
    return static_cast<std::byte*>(memory_.get()) + offset;
  }
  std::byte* slots_on_device() const {
    return on_device(schedule_.resident_bytes + schedule_.workspace_bytes);
  }
  std::byte* device_slot(std::int64_t chunk) const {
    return slots_on_device() + chunk % chunks_in_flight * schedule_.slot_bytes();
  }
  /// The reference evaluator needs no transfers: chunks are packed where it reads them.
  std::byte* host_slot(std::int64_t chunk) const {
    if (device_ == nullptr) return device_slot(chunk);
    return static_cast<std::byte*>(staging_->pinned.get()) +
           chunk % chunks_in_flight * schedule_.slot_bytes();
  }

  /// Regions lie one after another.
  static std::byte* take(std::byte*& next, const Region& region) {
    return std::exchange(next, next + room_for(region));
  }

  HostRegion on_host(Direction direction, const Region& region) const {
    return {(direction == Direction::pack ? call_.inputs : call_.outputs)[region.array],
            region.box};
  }

  void wait_for_compute() {
    if (device_ == nullptr) return;
    device_->synchronize(staging_->compute);
    raise_fault(*device_, staging_->compute);
  }

  /// For what crosses only once.
  void copy_now(Direction direction, const Region& region, std::byte* there) {
    const HostRegion host = on_host(direction, region);
    const auto copy_on_host = [&](std::byte* packed) {
      copier_.start(direction, host, packed);
      copier_.wait(copier_.ticket());
    };
    if (device_ == nullptr) return copy_on_host(there);
    std::vector<std::byte> buffer(host.is_packed() ? 0 : region.bytes());
    std::byte* packed = host.is_packed() ? host.data : buffer.data();
    if (direction == Direction::unpack) device_->copy(packed, there, region.bytes());
    if (!host.is_packed()) copy_on_host(packed);
    if (direction == Direction::pack) device_->copy(there, packed, region.bytes());
  }

  void start_packing(std::int64_t chunk) {
    std::byte* next = host_slot(chunk);
    for (const Region& read : schedule_.chunks[chunk].binding.reads) {
      if (!schedule_.streams(read)) continue;
      copier_.start(Direction::pack, on_host(Direction::pack, read), take(next, read));
    }
    slot(chunk).packed = copier_.ticket();
  }

  void queue_on_device(std::int64_t chunk) {
    copier_.wait(slot(chunk).packed);
    const Schedule::Task& task = schedule_.chunks[chunk];
    std::byte *here = host_slot(chunk), *there = device_slot(chunk);
    const std::int64_t results = schedule_.upload_bytes;
    if (device_ == nullptr) return compute(task, there, there + results);

    const auto transfer = [&](std::byte* to, std::byte* from, std::int64_t bytes, Stream stream) {
      if (bytes > 0) device_->queue_copy(to, from, bytes, stream);
    };
    transfer(there, here, task.upload_bytes, staging_->upload);
    device_->queue_wait(device_->record(staging_->upload), staging_->compute);
    compute(task, there, there + results);
    device_->queue_wait(device_->record(staging_->compute), staging_->download);
    transfer(here + results, there + results, task.download_bytes, staging_->download);
    slot(chunk).downloaded = device_->record(staging_->download);
  }

  void start_unpacking(std::int64_t chunk) {
    if (device_ != nullptr) {
      device_->wait(slot(chunk).downloaded);
      raise_fault(*device_, staging_->compute);
    }
    std::byte* next = host_slot(chunk) + schedule_.upload_bytes;
    for (const Region& write : schedule_.chunks[chunk].binding.writes) {
      if (write.is_total) continue;
      copier_.start(Direction::unpack, on_host(Direction::unpack, write), take(next, write));
    }
    slot(chunk).unpacked = copier_.ticket();
  }

  void compute(const Schedule::Task& task, std::byte* uploaded, std::byte* results) const {
    const Graph& graph = schedule_.routines[task.routine].graph;
    const auto& [reads, writes, offsets] = task.binding;
    if (writes.empty()) return;
    const auto kept = [&](const Region& region) {
      return on_device(schedule_.resident.at(region));
    };
    std::vector<ArrayView> inputs, outputs;
    for (const Region& read : reads) {
      std::byte* data = schedule_.streams(read) ? take(uploaded, read) : kept(read);
      inputs.push_back({data, read.dtype, graph.inputs[inputs.size()].shape, {}, location_});
    }
    for (const Region& write : writes) {
      std::byte* data = write.is_total ? kept(write) : take(results, write);
      outputs.push_back({data, write.dtype, graph.outputs[outputs.size()]->shape, {}, location_});
    }
    std::vector<double> scalars(call_.scalars.begin(), call_.scalars.end());
    scalars.insert(scalars.end(), offsets.begin(), offsets.end());
    const Call call{inputs, scalars, outputs, {.stream = staging_->compute}};
    if (device_ == nullptr) return evaluate_on_host(graph, call);
    plans_[task.routine].launch(call, {memory_, on_device(schedule_.resident_bytes)});
  }

  const Schedule& schedule_;
  std::span<const LoadedPlan> plans_;
  const Call& call_;
  Location location_;
  Device* device_;
  std::shared_ptr<Staging> staging_;
  std::shared_ptr<void> memory_;
  std::array<Slot, chunks_in_flight> slots_;
  Copier copier_;  // last, so that its threads end before the memory goes
};

}  // namespace

void run_pipeline(const Schedule& schedule, std::span<const LoadedPlan> plans, Location location,
                  const Call& call, const Progress& progress) {
  Pipeline pipeline(schedule, plans, location, call);
  try {
    pipeline.run(progress);
  } catch (...) {
    pipeline.abandon();
    throw;
  }
}

}  // namespace warpfuse::chunks
