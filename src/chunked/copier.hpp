// Copies between the caller's arrays and packed buffers. One core is far slower than PCIe, so
// this takes many, and runs beside the thread that drives the GPU.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <thread>

#include "chunked/box.hpp"
#include "warpfuse/tensor.hpp"

namespace warpfuse::chunks {

/// A box of a host array, with its axes merged where they lie in order.
struct HostRegion {
  std::byte* data = nullptr;
  int element_bytes = 0;
  Shape shape;      // at least one axis
  Strides strides;  // in bytes

  HostRegion(const ArrayView& array, const Box& box);
  bool is_packed() const { return shape.size() == 1 && strides[0] == element_bytes; }
};

enum class Direction : std::uint8_t { pack, unpack };

/// Destroying it drops the copies that have not begun.
class Copier {
 public:
  /// Stands for all the copies started so far.
  using Ticket = std::int64_t;

  /// Starts as many threads as copies of about so many bytes at a time can keep busy.
  explicit Copier(std::int64_t bytes);

  void start(Direction direction, const HostRegion& region, std::byte* packed);
  Ticket ticket() const { return started_; }
  /// Takes part in the work until those copies are complete.
  void wait(Ticket ticket);

 private:
  struct Share {
    Ticket number;
    Direction direction;
    HostRegion region;
    std::byte* packed;
    Range elements;

    void copy() const;
  };
  /// Copies shares until `done`. Waking threads for each chunk slows the pipeline, so none
  /// sleeps unless it has been idle for a while.
  void work_until(const std::function<bool()>& done);
  std::unique_lock<std::mutex> lock();

  std::atomic<Ticket> started_ = 0, taken_ = 0;
  std::atomic<Ticket> finished_ = 0;  // all before this one are
  std::mutex mutex_;                  // guards changes to those, and the next two
  std::deque<Share> waiting_;
  std::set<Ticket> finished_early_;
  std::vector<std::jthread> threads_;  // last, so that they end first
};

}  // namespace warpfuse::chunks
