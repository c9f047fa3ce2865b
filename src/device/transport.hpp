// What carries a group's collectives.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "device/device.hpp"

namespace warpfuse::dist {

struct Transfer {
  Exchange exchange{};
  int by = 0;
  DType dtype{};
  const std::byte* sent = nullptr;
  std::int64_t sent_bytes = 0;
  std::byte* received = nullptr;
  std::int64_t received_bytes = 0;
};

/// One thread at a time queues work. Every method throws once the transport has failed.
class Transport : public std::enable_shared_from_this<Transport> {
 public:
  virtual ~Transport() = default;

  /// Fails unless all ranks give this signature: at once if it `waits`, and else perhaps later.
  virtual void compare(const std::string& signature, bool waits, Stream stream) = 0;
  /// Starts after what `stream` holds so far, and runs beside what it gets next.
  virtual void start(const Transfer& transfer, Stream stream) = 0;
  /// Makes `stream` wait for all that has been started.
  virtual void join(Stream stream) = 0;

 protected:
  /// Keeps the first reason, and tells `raise_group_failure` of it.
  void note_failure(const std::string& reason);
  bool has_failed() const;
  void raise_failure() const;

 private:
  std::string failure_;
};

/// Throws, once, if a transport has failed and no call has said so yet.
void raise_group_failure();

/// For arrays in host memory. `run` does one transfer, or throws.
std::shared_ptr<Transport> host_transport(int size, std::function<void(const Transfer&)> run);

struct Ranks {
  int rank = 0;
  int size = 1;
  std::shared_ptr<Transport> on_host;  // a spec has neither
  std::shared_ptr<Transport> on_gpu;
  Location gpu;
  /// Those that throw count too, or that rank's next call would meet the others' last.
  mutable std::int64_t calls = 0;

  /// `device` is null for the reference evaluator. While `profiling`, a spec receives what it
  /// sends.
  std::shared_ptr<Transport> transport(Device* device, bool profiling = false) const;
};

}  // namespace warpfuse::dist
