#include "chunked/copier.hpp"

#include <cstring>

#include "runtime/layout.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace warpfuse::chunks {
namespace {

/// The caller's thread included.
constexpr std::int64_t max_copy_threads = 16;
/// What a thread takes at a time.
constexpr std::int64_t bytes_per_share = 256 << 10;
/// `start` waits for room beyond this.
constexpr std::size_t max_queued_shares = 1024;

/// How often an idle thread looks for work before it starts to sleep between looks.
constexpr int patience = 2000;

/// An ordinary store first reads its line from memory, which is half as much traffic again.
/// `memcpy` avoids that only for sizes far above a share's.
void copy_past_caches(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = 0;
#ifdef __SSE2__
  constexpr std::size_t line = 64, least_bytes = 16 << 10;
  if (bytes >= least_bytes) {
    done = -reinterpret_cast<std::uintptr_t>(to) % line;
    std::memcpy(to, from, done);
    for (; done + line <= bytes; done += line) {
      const auto* source = reinterpret_cast<const __m128i*>(from + done);
      auto* target = reinterpret_cast<__m128i*>(to + done);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
    _mm_sfence();
  }
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

template <int bytes>
void copy_spaced(std::byte* to, std::int64_t to_step, const std::byte* from, std::int64_t from_step,
                 std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_step, from + i * from_step, bytes);
  }
}

}  // namespace

HostRegion::HostRegion(const ArrayView& array, const Box& box)
    : data(static_cast<std::byte*>(array.data)), element_bytes(itemsize(array.dtype)) {
  const Strides given = strides_of(array);
  for (std::size_t axis = 0; axis < box.size(); ++axis) {
    if (array.shape[axis] == 1) continue;
    const std::int64_t length = box[axis].length(), stride = given[axis] * element_bytes;
    data += box[axis].begin * stride;
    if (length == 1) continue;
    if (!shape.empty() && strides.back() == length * stride) {
      shape.back() *= length;
      strides.back() = stride;
    } else {
      shape.push_back(length);
      strides.push_back(stride);
    }
  }
  if (shape.empty()) {
    shape = {1};
    strides = {element_bytes};
  }
}

void Copier::Share::copy() const {
  const auto& [data, bytes, shape, strides] = region;
  const auto copy_run = bytes == 1   ? copy_spaced<1>
                        : bytes == 2 ? copy_spaced<2>
                        : bytes == 4 ? copy_spaced<4>
                                     : copy_spaced<8>;
  for (std::int64_t next = elements.begin; next < elements.end;) {
    std::byte* place = data;
    std::int64_t rest = next;
    for (std::size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) {
      place += rest % shape[axis] * strides[axis];
    }
    const std::int64_t count = std::min(shape.back() - next % shape.back(), elements.end - next);
    std::byte* in_buffer = packed + next * bytes;
    if (strides.back() != bytes) {
      direction == Direction::pack ? copy_run(in_buffer, bytes, place, strides.back(), count)
                                   : copy_run(place, strides.back(), in_buffer, bytes, count);
    } else if (direction == Direction::pack) {
      std::memcpy(in_buffer, place, count * bytes);  // the buffers are reused, and stay in cache
    } else {
      copy_past_caches(place, in_buffer, count * bytes);
    }
    next += count;
  }
}

Copier::Copier(std::int64_t bytes) : ring_(max_queued_shares) {
  const std::int64_t cores = std::thread::hardware_concurrency();
  for (auto count = std::min({max_copy_threads, cores, bytes / bytes_per_share}); count > 1;
       --count) {
    threads_.emplace_back(
        [this](const std::stop_token& stop) { work_until([&] { return stop.stop_requested(); }); });
  }
}

Copier::~Copier() {
  for (std::jthread& thread : threads_) thread.request_stop();  // so that they end side by side
}

void Copier::start(Direction direction, const HostRegion& region, std::byte* packed) {
  const std::int64_t size = element_count(region.shape),
                     each = bytes_per_share / region.element_bytes;
  for (std::int64_t begin = 0; begin < size; begin += each) {
    wait(started_ - std::ssize(ring_) + 1);
    Share& next = share(started_);
    next.direction = direction;
    next.region = region;
    next.packed = packed;
    next.elements = {begin, std::min(begin + each, size)};
    next.is_copied = false;
    ++started_;
  }
}

void Copier::wait(Ticket ticket) {
  work_until([&] {
    while (finished_ < ticket && share(finished_).is_copied) ++finished_;
    return finished_ >= ticket;
  });
}

void Copier::work_until(const std::function<bool()>& done) {
  for (int idle = 0; !done();) {
    if (Ticket number = taken_; number == started_) {
      idle = std::min(idle + 1, patience);
      idle < patience ? std::this_thread::yield()
                      : std::this_thread::sleep_for(std::chrono::microseconds(100));
    } else if (taken_.compare_exchange_weak(number, number + 1)) {
      share(number).copy();
      share(number).is_copied = true;
      idle = 0;
    }
  }
}

}  // namespace warpfuse::chunks
