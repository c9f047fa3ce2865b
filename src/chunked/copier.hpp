// Copies between the caller's arrays and packed buffers. One core is far slower than PCIe, so
// this takes many, and runs beside the thread that drives the GPU.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <thread>
#include <vector>

#include "chunked/box.hpp"
#include "warpfuse/tensor.hpp"

namespace warpfuse::chunks {

/// A box of a host array, with its axes merged where they lie in order.
struct HostRegion {
  std::byte* data = nullptr;
  int element_bytes = 0;
  Shape shape;      // at least one axis
  Strides strides;  // in bytes

  HostRegion() = default;
  HostRegion(const ArrayView& array, const Box& box);
  bool is_packed() const { return shape.size() == 1 && strides[0] == element_bytes; }
};

enum class Direction : std::uint8_t { pack, unpack };

/// Only one thread may call it. Its destructor drops the copies that have not begun.
class Copier {
 public:
  /// Stands for all the copies started so far.
  using Ticket = std::int64_t;

  /// Starts as many threads as copies of about so many bytes at a time can keep busy.
  explicit Copier(std::int64_t bytes);

  ~Copier();

  void start(Direction direction, const HostRegion& region, std::byte* packed);
  Ticket ticket() const { return started_; }
  /// Takes part in the work until those copies are complete.
  void wait(Ticket ticket);

 private:
  struct Share {
    Direction direction = Direction::pack;
    HostRegion region;
    std::byte* packed = nullptr;
    Range elements;
    std::atomic<bool> is_copied = false;

    void copy() const;
  };
  Share& share(Ticket number) { return ring_[number % std::ssize(ring_)]; }
  /// Copies shares until `done`. Waking threads for each chunk slows the pipeline, so none
  /// sleeps unless it has been idle for a while.
  void work_until(const std::function<bool()>& done);

  // The queue has no lock: 16 threads that spin on one spend longer there than the GPU does on
  // their chunks.
  std::vector<Share> ring_;
  std::atomic<Ticket> started_ = 0, taken_ = 0;
  Ticket finished_ = 0;                // all before this one were seen to be copied
  std::vector<std::jthread> threads_;  // last, so that they end first
};

}  // namespace warpfuse::chunks
