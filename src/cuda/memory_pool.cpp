#include "cuda/memory_pool.hpp"

#include <algorithm>

#include "device/device.hpp"
#include "support.hpp"

namespace warpfuse::cuda {
namespace {

// What one stream may keep idle before a request that none of it fits returns it to the driver.
constexpr std::size_t max_idle_bytes = std::size_t{256} << 20;
constexpr std::size_t max_idle_blocks = 1024;

void wait_for(const std::vector<std::shared_ptr<CUevent_st>>& events, CUstream stream) {
  for (const auto& event : events) {
    check(driver().cuStreamWaitEvent(stream, event.get(), 0), "ordering two streams");
  }
}

}  // namespace

MemoryPool::MemoryPool(int index, CUdevice device, CUcontext context, CUstream own_stream)
    : index_(index), context_(context), own_stream_(own_stream) {
  check(driver().cuDeviceTotalMem(&total_bytes_, device), "asking for the GPU's memory");
  int has_pools = 0;
  check(
      driver().cuDeviceGetAttribute(&has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, device),
      "asking about the GPU");
  if (has_pools == 0) return;
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = index;
  check(driver().cuMemPoolCreate(&pool_, &properties), "creating a memory pool");
  // By default a pool unmaps its free memory at every wait, and mapping it again takes
  // milliseconds.
  cuuint64_t kept_bytes = total_bytes_ / 8;
  check(driver().cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept_bytes),
        "setting up the memory pool");
}

MemoryPool::Queue MemoryPool::queue_of(CUstream stream, CUgraph* graph) const {
  // The legacy stream cannot be captured. Each green context has one of its own.
  if (stream == nullptr || stream == CU_STREAM_LEGACY) {
    const bool is_green = serves_green_contexts_ && current_context() != context_;
    const auto context = reinterpret_cast<std::uintptr_t>(is_green ? current_context() : nullptr);
    return {std::nullopt, ~std::uint64_t{context}};
  }
  CUstreamCaptureStatus status{};
  cuuint64_t capture = 0;
  check(
      driver().cuStreamGetCaptureInfo(stream, &status, &capture, graph, nullptr, nullptr, nullptr),
      "asking about the stream");
  if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
    fail("the stream is capturing a CUDA graph, and an earlier error has invalidated the capture");
  }
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) {
    return {capture, reinterpret_cast<std::uintptr_t>(stream)};
  }
  // Not the handle: a new stream can get that of a destroyed one whose work is still running.
  unsigned long long id = 0;
  check(driver().cuStreamGetId(stream, &id), "asking about the stream");
  return {std::nullopt, id};
}

bool MemoryPool::capturing(CUstream stream) const { return queue_of(stream).capture.has_value(); }

std::shared_ptr<void> MemoryPool::lend(Block block) {
  auto* data = reinterpret_cast<void*>(block.address);
  return {data, Lease{this, std::move(block)}};
}

std::shared_ptr<void> MemoryPool::allocate(std::size_t bytes, CUstream stream) {
  CUgraph graph = nullptr;
  const Queue queue = queue_of(stream, &graph);
  std::unique_lock lock(mutex_);
  auto idle = idle_.extract({queue, bytes});
  lock.unlock();
  if (idle) {
    const std::vector<Event> uses = std::exchange(idle.mapped().uses, {});
    wait_for(uses, stream);
    return lend(std::move(idle.mapped()));
  }

  const OutsideCapture outside;
  if (queue.capture) {
    capture_of(queue, graph);
    const auto attempt = [&](CUdeviceptr* address) { return driver().cuMemAlloc(address, bytes); };
    return lend({from_driver(bytes, false, attempt), bytes, queue});
  }
  limit_idle(queue, stream);
  const auto attempt = [&](CUdeviceptr* address) {
    if (pool_ == nullptr) return driver().cuMemAlloc(address, bytes);
    return driver().cuMemAllocFromPoolAsync(address, bytes, pool_, stream);
  };
  return lend({from_driver(bytes, true, attempt), bytes, queue, true});
}

std::shared_ptr<void> MemoryPool::allocate_unordered(std::size_t bytes) {
  const ContextScope scope(context_);
  const OutsideCapture outside;
  const auto attempt = [&](CUdeviceptr* address) { return driver().cuMemAlloc(address, bytes); };
  return lend({from_driver(bytes, true, attempt), bytes});
}

CUdeviceptr MemoryPool::from_driver(std::size_t bytes, bool may_wait,
                                    const std::function<CUresult(CUdeviceptr*)>& attempt) {
  if (bytes > total_bytes_) out_of_memory(bytes, Location::cuda(index_));
  CUdeviceptr address = 0;
  CUresult result = attempt(&address);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    if (may_wait) synchronize();
    if (pool_ != nullptr) check(driver().cuMemPoolTrimTo(pool_, 0), "trimming the memory pool");
    result = attempt(&address);
  }
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    // The pool keeps what it mapped on the way.
    if (pool_ != nullptr) driver().cuMemPoolTrimTo(pool_, 0);
    out_of_memory(bytes, Location::cuda(index_));
  }
  check(result, "allocating memory");
  return address;
}

void MemoryPool::to_driver(const Block& block, CUstream stream) const {
  if (pool_ != nullptr)
    return check(driver().cuMemFreeAsync(block.address, stream), "freeing memory");
  check(driver().cuStreamSynchronize(stream), "freeing memory");
  check(driver().cuMemFree(block.address), "freeing memory");
}

void MemoryPool::take_back(Block block) noexcept {
  if (forked_after_start()) return;
  try {
    if (block.home) {
      const std::pair key(*block.home, block.bytes);
      const std::scoped_lock lock(mutex_);
      idle_.emplace(key, std::move(block));
    } else {
      const ContextScope scope(context_);
      const OutsideCapture outside;
      driver().cuMemFree(block.address);  // waits for the work that may use it
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down
  }
}

/// `wanted` runs under the lock.
MemoryPool::Idle MemoryPool::take_idle_if(const std::function<bool(const Queue&)>& wanted) {
  const std::scoped_lock lock(mutex_);
  Idle taken;
  for (auto next = idle_.begin(); next != idle_.end();) {
    const auto entry = next++;
    if (wanted(entry->first.first)) taken.insert(idle_.extract(entry));
  }
  return taken;
}

void MemoryPool::limit_idle(const Queue& queue, CUstream stream) {
  std::size_t bytes = 0;
  std::size_t blocks = 0;
  {
    const std::scoped_lock lock(mutex_);
    for (auto entry = idle_.lower_bound({queue, 0});
         entry != idle_.end() && entry->first.first == queue; ++entry, ++blocks) {
      bytes += entry->second.bytes;
    }
  }
  if (bytes <= max_idle_bytes && blocks <= max_idle_blocks) return;
  for (const auto& [key, block] : take_idle_if([&](const Queue& home) { return home == queue; })) {
    wait_for(block.uses, stream);
    to_driver(block, stream);
  }
}

void MemoryPool::synchronize() {
  const ContextScope scope(context_);  // a primary context also waits for its green ones
  // Taken first, because a block that is dropped during the wait may be in use after it.
  Idle finished = take_idle_if([](const Queue& home) { return !home.capture; });
  if (const CUresult result = driver().cuCtxSynchronize(); result != CUDA_SUCCESS) {
    const std::scoped_lock lock(mutex_);
    idle_.merge(finished);
    check(result, "waiting for the GPU");
  }
  release_finished_captures();
  if (finished.empty()) return;
  for (const auto& [key, block] : finished) to_driver(block, own_stream_);
  check(driver().cuStreamSynchronize(own_stream_), "freeing memory");
}

void MemoryPool::record_use(std::span<const std::shared_ptr<void>* const> owners, CUstream stream) {
  std::optional<Queue> queue;
  CUgraph graph = nullptr;
  Event event;
  for (const std::shared_ptr<void>* owner : owners) {
    auto* lease = std::get_deleter<Lease>(*owner);
    if (lease == nullptr || lease->pool != this) continue;
    if (!queue) queue = queue_of(stream, &graph);
    Block& block = lease->block;
    if (block.home == queue) continue;
    if (queue->capture) {
      Capture& capture = capture_of(*queue, graph);
      const std::scoped_lock lock(mutex_);
      capture.kept.insert(*owner);
    } else if (block.tracks_uses) {
      const std::scoped_lock lock(mutex_);
      if (!event) event = record_event(queue->stream, stream);
      if (std::ranges::find(block.uses, event) != block.uses.end()) continue;
      const OutsideCapture outside;
      std::erase_if(block.uses, [](const Event& use) {
        return driver().cuEventQuery(use.get()) == CUDA_SUCCESS;
      });
      block.uses.push_back(event);
    }
  }
}

/// A stream has one event, which each use moves later. That can only make a wait longer.
MemoryPool::Event MemoryPool::record_event(std::uint64_t stream_id, CUstream stream) {
  Event event = events_[stream_id].lock();
  if (!event) {
    std::erase_if(events_, [](const auto& entry) { return entry.second.expired(); });
    event = create_event(CU_EVENT_DISABLE_TIMING);
    events_[stream_id] = event;
  }
  check(driver().cuEventRecord(event.get(), stream), "recording an event");
  return event;
}

void MemoryPool::wait_for_uses(const std::shared_ptr<void>& owner, CUstream stream) {
  Block& block = std::get_deleter<Lease>(owner)->block;
  const std::uint64_t stream_id = queue_of(stream).stream;
  const std::scoped_lock lock(mutex_);
  block.tracks_uses = true;
  const bool is_own = block.uses.size() == 1 && block.uses[0] == events_[stream_id].lock();
  if (!is_own) wait_for(block.uses, stream);
}

MemoryPool::Capture& MemoryPool::capture_of(const Queue& queue, CUgraph graph) {
  std::unique_lock lock(mutex_);
  const auto [entry, is_new] = captures_.try_emplace(*queue.capture);
  lock.unlock();
  if (is_new) {
    // The callback may not call CUDA, so it only leaves a mark.
    const CUhostFn finish = [](void* capture) { static_cast<Capture*>(capture)->finished = true; };
    CUuserObject object = nullptr;
    check(driver().cuUserObjectCreate(&object, &entry->second, finish, 1,
                                      CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
          "tying memory to a graph");
    check(driver().cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE),
          "tying memory to a graph");
    release_finished_captures();
  }
  return entry->second;
}

void MemoryPool::release_finished_captures() {
  std::map<std::uint64_t, Capture> finished;
  {
    const std::scoped_lock lock(mutex_);
    for (auto next = captures_.begin(); next != captures_.end();) {
      const auto entry = next++;
      if (entry->second.finished) finished.insert(captures_.extract(entry));
    }
  }
  finished.clear();  // drops what they kept, which takes the lock

  const OutsideCapture outside;
  const auto is_orphan = [&](const Queue& home) {
    return home.capture && !captures_.contains(*home.capture);
  };
  for (const auto& [key, block] : take_idle_if(is_orphan)) {
    check(driver().cuMemFree(block.address), "freeing a graph's memory");
  }
}

}  // namespace warpfuse::cuda
