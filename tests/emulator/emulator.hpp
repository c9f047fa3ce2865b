// A Device that runs the real generated kernels on the CPU, and fails where a GPU would forgive.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "device/device.hpp"
#include "emulator/compiler.hpp"

namespace warpfuse::emulator {

struct Settings {
  std::filesystem::path cache;
  std::string compiler_flags;
  std::uint32_t seed = 0;
  int sm_count = 4;    // few, so that small inputs already fill the GPU
  std::string limits;  // see `with_limits_of`
};

/// Work is complete when the call that queues it returns, so streams mean nothing.
class Emulator final : public Device {
 public:
  explicit Emulator(const Settings& settings);

  const Gpu& gpu() const override { return gpu_; }
  std::vector<Kernel> load(std::span<const KernelStep> steps) override;
  LibraryCall load(MatmulCall& call) override;
  LibraryCall load(const OpaqueCall& call) override;
  void begin_call(std::span<const ArrayView> inputs, std::span<const ArrayView> outputs,
                  std::span<std::byte> workspace) override;

  std::shared_ptr<void> allocate(std::size_t bytes, Stream) override {
    return allocate_unordered(bytes);
  }
  std::shared_ptr<void> allocate_unordered(std::size_t bytes) override;
  void record_use(std::span<const std::shared_ptr<void>* const>, Stream) override {}
  void wait_for_uses(const std::shared_ptr<void>&, Stream) override {}
  void copy(void* to, const void* from, std::size_t bytes) override;
  void queue_copy(void* to, const void* from, std::size_t bytes, Stream) override {
    copy(to, from, bytes);
  }
  std::vector<double> time(std::span<const Work> work, std::span<std::byte>, Stream) override;
  void synchronize() override {}
  void synchronize(Stream) override {}

  std::int64_t* random_state() override { return &random_state_; }

  std::shared_ptr<void> allocate_pinned(std::size_t bytes) override {
    return allocate_unordered(bytes);
  }
  Stream new_stream() override { return nullptr; }
  Event record(Stream) override { return nullptr; }
  void queue_wait(const Event&, Stream) override {}
  void wait(const Event&) override {}

  /// Decides the order of blocks and threads. Change it only while no call is running.
  std::uint32_t seed;
  /// What `time` says of each piece of work, once it has run. It measures nothing.
  std::function<double()> fake_seconds = [] { return 1e-3; };

 private:
  Kernel load_one(const KernelCall& call) const;

  Gpu gpu_;
  Compiler compiler_;
  std::int64_t random_state_ = 0;
};

/// The one that the tests share, with the settings of WARPFUSE_EMULATOR_CACHE, _FLAGS, _SEED, _SMS.
/// There is another for the limits of each named target, which runs the portable kernels.
Emulator& instance(const std::string& limits = "");

}  // namespace warpfuse::emulator
