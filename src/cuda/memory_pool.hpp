// One GPU's memory.
//
// The driver's stream-ordered pool does the splitting and merging. In front of it, a dropped block
// waits for the next request of its size on the stream that it was made for. So a warm call asks
// the driver for nothing, and dropping a tensor never touches a stream that may be gone by then.
// Some virtual GPUs have no such pool, and then each block is an allocation of its own.
//
// Memory used in a captured graph lives as long as the graph. It comes from cuMemAlloc, because a
// graph with allocation nodes of its own can have only one instance.
#pragma once

#include <atomic>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "cuda/driver.hpp"

namespace warpfuse::cuda {

/// See Device for the methods. Any thread may call them, with its context current, or a green part
/// of that. It must never be destroyed.
class MemoryPool {
 public:
  /// `own_stream` is one that no caller's work is on.
  MemoryPool(int index, CUdevice device, CUcontext context, CUstream own_stream);

  std::shared_ptr<void> allocate(std::size_t bytes, CUstream stream);
  std::shared_ptr<void> allocate_unordered(std::size_t bytes);
  void record_use(std::span<const std::shared_ptr<void>* const> owners, CUstream stream);
  void wait_for_uses(const std::shared_ptr<void>& owner, CUstream stream);
  bool capturing(CUstream stream) const;
  void serve_green_contexts() { serves_green_contexts_ = true; }

  /// Waits for the GPU, and then gives the idle blocks back to the driver.
  void synchronize();

 private:
  /// Work that runs in order: a stream's, or a stream's within one capture.
  struct Queue {
    std::optional<std::uint64_t> capture;
    std::uint64_t stream = 0;
    auto operator<=>(const Queue&) const = default;
  };
  /// Marks a stream's latest use of other streams' blocks.
  using Event = std::shared_ptr<CUevent_st>;

  struct Block {
    CUdeviceptr address = 0;
    std::size_t bytes = 0;
    std::optional<Queue> home;  // none for unordered memory
    bool tracks_uses = false;
    std::vector<Event> uses;  // on streams other than `home`
  };
  /// The deleter of the pointers handed out, and so the way from one back to its Block.
  struct Lease {
    MemoryPool* pool;
    Block block;
    void operator()(void* /*data*/) noexcept { pool->take_back(std::move(block)); }
  };
  struct Capture {
    std::set<std::shared_ptr<void>, std::owner_less<>> kept;  // blocks from outside the capture
    std::atomic<bool> finished = false;  // the graph is destroyed, and its last replay has ended
  };
  using Idle = std::multimap<std::pair<Queue, std::size_t>, Block>;

  Queue queue_of(CUstream stream, CUgraph* graph = nullptr) const;
  std::shared_ptr<void> lend(Block block);
  void take_back(Block block) noexcept;
  CUdeviceptr from_driver(std::size_t bytes, bool may_wait,
                          const std::function<CUresult(CUdeviceptr*)>& attempt);
  /// After the work on `stream`.
  void to_driver(const Block& block, CUstream stream) const;
  Idle take_idle_if(const std::function<bool(const Queue&)>& wanted);
  void limit_idle(const Queue& queue, CUstream stream);
  Event record_event(std::uint64_t stream_id, CUstream stream);
  Capture& capture_of(const Queue& queue, CUgraph graph);
  void release_finished_captures();

  int index_;
  CUcontext context_;
  CUstream own_stream_;
  std::size_t total_bytes_ = 0;
  CUmemoryPool pool_ = nullptr;  // null if the GPU has none
  std::atomic<bool> serves_green_contexts_ = false;

  std::mutex mutex_;  // guards what follows, and every Block's `uses`
  Idle idle_;
  std::map<std::uint64_t, std::weak_ptr<CUevent_st>> events_;  // by stream
  std::map<std::uint64_t, Capture> captures_;
};

}  // namespace warpfuse::cuda
