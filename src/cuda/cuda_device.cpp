#include "cuda/cuda_device.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <mutex>
#include <unordered_map>

#include "cuda/kernel_cache.hpp"
#include "cuda/libraries.hpp"
#include "cuda/memory_pool.hpp"
#include "cuda/replay.hpp"
#include "device/globals.hpp"
#include "support.hpp"

namespace warpfuse {
namespace cuda {
namespace {

constexpr int max_gpus = 64;
constexpr int shared_bytes_without_opt_in = 48 << 10;

CUtensorMapDataType element_type(const TensorMap& map) {
  if (map.element_bytes == 4) return CU_TENSOR_MAP_DATA_TYPE_UINT32;
  return map.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
}

CUtensorMapL2promotion l2_promotion(const TensorMap& map) {
  return map.reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
}

CUresult encode_tiled(CUtensorMap& encoded, const TensorMap& map, void* address) {
  const auto lengths = std::bit_cast<std::array<cuuint64_t, 4>>(map.lengths);
  const auto strides = std::bit_cast<std::array<cuuint64_t, 3>>(map.strides);
  const std::array<cuuint32_t, 4> box{cuuint32_t(map.box_width()), cuuint32_t(map.box_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  return driver().cuTensorMapEncodeTiled(&encoded, element_type(map), 4, address, lengths.data(),
                                         strides.data(), box.data(), steps.data(),
                                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                         l2_promotion(map), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

/// Its axes are the channels, those of the pixels, and the images.
CUresult encode_im2col(CUtensorMap& encoded, const TensorMap& map, void* address) {
  std::array<cuuint64_t, 5> lengths{cuuint64_t(map.lengths[0]), cuuint64_t(map.lengths[1])};
  std::array<cuuint64_t, 4> strides{cuuint64_t(map.strides[0])};
  std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  std::array<int, 3> lower{}, upper{};
  for (std::size_t i = 0; i < map.im2col.size(); ++i) {
    const TensorMap::PixelAxis& axis = map.im2col[i];
    lengths[i + 2] = lengths[i + 1] / axis.length;
    lengths[i + 1] = axis.length;
    strides[i + 1] = strides[i] * axis.length;
    steps[i + 1] = axis.stride;
    lower[i] = axis.lower;
    upper[i] = axis.upper;
  }
  return driver().cuTensorMapEncodeIm2col(&encoded, element_type(map), map.im2col.size() + 2,
                                          address, lengths.data(), strides.data(), lower.data(),
                                          upper.data(), map.box_width(), map.box_rows, steps.data(),
                                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                          l2_promotion(map), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

void encode(const TensorMap& map, std::byte* arguments) {
  void* address = nullptr;
  std::memcpy(static_cast<void*>(&address), arguments + map.position, sizeof(address));
  alignas(TensorMap::bytes) CUtensorMap encoded;
  check((map.im2col.empty() ? encode_tiled : encode_im2col)(encoded, map, address),
        "describing an array for tensor copies");
  std::memcpy(arguments + map.position, &encoded, TensorMap::bytes);
}

void launch_kernel(CUfunction function, const Launch& launch, std::byte* arguments, Stream stream) {
  CUlaunchAttribute cluster{};
  cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  cluster.value.clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1};
  const CUlaunchConfig config{
      .gridDimX = static_cast<unsigned>(launch.blocks),
      .gridDimY = 1,
      .gridDimZ = 1,
      .blockDimX = static_cast<unsigned>(launch.threads),
      .blockDimY = 1,
      .blockDimZ = 1,
      .sharedMemBytes = static_cast<unsigned>(launch.shared_bytes),
      .hStream = stream,
      .attrs = &cluster,
      .numAttrs = launch.cluster > 1 ? 1U : 0U,
  };
  void* parameter = arguments;
  if (is_recording()) return record_launch(config, function, &parameter);
  const CUresult result = driver().cuLaunchKernelEx(&config, function, &parameter, nullptr);
  if (result == CUDA_SUCCESS) return;
  check(result,
        fmt::format("launching {} blocks of {} threads, in clusters of {}, with {} bytes of "
                    "shared memory",
                    launch.blocks, launch.threads, launch.cluster, launch.shared_bytes));
}

/// Two events of the current context.
class Stopwatch {
 public:
  void time(const Device::Work& work, Stream stream) const {
    check(driver().cuEventRecord(start_.get(), stream), "recording an event");
    work();
    check(driver().cuEventRecord(end_.get(), stream), "recording an event");
  }
  /// Once the work is complete.
  double seconds() const {
    float milliseconds = 0;
    check(driver().cuEventElapsedTime(&milliseconds, start_.get(), end_.get()), "reading a time");
    return milliseconds / 1e3;
  }

 private:
  std::shared_ptr<CUevent_st> start_ = create_event(CU_EVENT_DEFAULT);
  std::shared_ptr<CUevent_st> end_ = create_event(CU_EVENT_DEFAULT);
};

CUstream create_stream() {
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  return stream;
}

/// A GPU, as one of its contexts has it.
class CudaDevice final : public Device {
 public:
  /// For the current context. `primary` is null if that is the primary one.
  CudaDevice(int index, CUdevice device, const Gpu& whole, CudaDevice* primary)
      : gpu_(within_context(whole)),
        context_(current_context()),
        primary_(primary != nullptr ? *primary : *this),
        own_stream_(create_stream()),
        cublas_(context_),
        cub_(context_) {
    // A green context is a part of the primary one, and has the same memory.
    if (primary != nullptr && is_green_context_current()) {
      memory_ = primary->memory_;
      memory_->serve_green_contexts();
      random_state_ = primary->random_state_;
      return;
    }
    memory_ = new MemoryPool(index, device, context_, own_stream_);
    random_state_ = memory_->allocate_unordered(sizeof(std::int64_t));
    const std::int64_t state = first_random_state();
    copy(random_state_.get(), &state, sizeof(state));
  }

  const Gpu& gpu() const override { return gpu_; }
  CUcontext context() const { return context_; }

  std::vector<Kernel> load(std::span<const KernelStep> steps) override {
    const std::string architecture = gpu_.architecture();
    std::vector<std::string> texts(steps.size());
    std::vector<KernelSource> sources;
    for (const auto& [call, operations] : steps) {
      if (call->launch.blocks > std::numeric_limits<std::int32_t>::max()) {
        fail("a kernel needs {} blocks, more than a GPU can launch", call->launch.blocks);
      }
      sources.push_back({texts[sources.size()] = call->source(), architecture, operations});
    }
    const std::vector<const Cubin*> cubins = kernel_cache().get(sources);

    const ContextScope scope(context_);
    const OutsideCapture outside;
    std::vector<Kernel> kernels;
    kernels.reserve(steps.size());
    for (std::size_t i = 0; i < steps.size(); ++i) {
      const KernelCall& call = *steps[i].call;
      kernels.emplace_back(
          [context = context_, function = function_of(*cubins[i], call), maps = call.tensor_maps](
              const Launch& launch, std::byte* arguments, Stream stream) {
            const ContextScope current(context);
            for (const TensorMap& map : maps) encode(map, arguments);
            launch_kernel(function, launch, arguments, stream);
          });
    }
    return kernels;
  }

  LibraryCall load(MatmulCall& call) override { return cublas_.load(call); }
  LibraryCall load(const OpaqueCall& call) override { return cub_.load(call); }

  /// Recording a launch costs the host about as much as replaying a graph. So it records a square
  /// root of the rounds, while the GPU is busy with those that are left over.
  void repeat(std::int64_t times, std::int64_t launches, const std::function<void()>& round,
              Stream stream) override {
    constexpr std::int64_t least_recorded = 16;
    if (times < least_recorded || is_recording() || capturing(stream))
      return Device::repeat(times, launches, round, stream);
    const std::int64_t rounds = std::llround(std::ceil(std::sqrt(1.0 * times / launches)));
    const std::int64_t replays = (times - 1) / rounds;
    Device::repeat(times - replays * rounds, launches, round, stream);
    const ContextScope scope(context_);
    const auto graph = record_graph([&] { Device::repeat(rounds, launches, round, stream); });
    for (std::int64_t i = 0; i < replays; ++i) {
      check(driver().cuGraphLaunch(graph.get(), stream), "replaying a loop's steps");
    }
  }

  WhileLoop load_while_loop() override {
    const ContextScope scope(context_);
    const OutsideCapture outside;
    const std::scoped_lock lock(loading_);
    if (condition_setter_ == nullptr) condition_setter_ = load_condition_setter();
    // Making and dropping a graph with a conditional node is slow, so each call updates the last.
    struct Kept {
      std::mutex mutex;
      GraphExec graph;
    };
    return [this, kept = std::make_shared<Kept>()](const std::byte* condition, const Work& round,
                                                   Stream stream) {
      const ContextScope current(context_);
      const auto work = [&] { record_while(condition_setter_, condition, round); };
      if (is_recording()) return work();
      if (capturing(stream)) return record_in_capture(stream, work);
      const std::scoped_lock launching(kept->mutex);
      kept->graph = record_graph(work, kept->graph);
      check(driver().cuGraphLaunch(kept->graph.get(), stream), "launching a while_loop");
    };
  }

  std::shared_ptr<void> allocate(std::size_t bytes, Stream stream) override {
    const ContextScope scope(context_);
    return memory_->allocate(bytes, stream);
  }
  std::shared_ptr<void> allocate_unordered(std::size_t bytes) override {
    return memory_->allocate_unordered(bytes);
  }
  void record_use(std::span<const std::shared_ptr<void>* const> owners, Stream stream) override {
    if (owners.empty()) return;
    const ContextScope scope(context_);
    memory_->record_use(owners, stream);
  }
  void wait_for_uses(const std::shared_ptr<void>& owner, Stream stream) override {
    const ContextScope scope(context_);
    memory_->wait_for_uses(owner, stream);
  }
  bool capturing(Stream stream) override {
    const ContextScope scope(context_);
    return memory_->capturing(stream);
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    const ContextScope scope(context_);
    const OutsideCapture outside;
    queue_copy(to, from, bytes, own_stream_);
    check(driver().cuStreamSynchronize(own_stream_), "copying");
  }
  void queue_copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    const ContextScope scope(context_);
    check(driver().cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to),
                                 reinterpret_cast<CUdeviceptr>(from), bytes, stream),
          "copying");
  }

  std::vector<double> time(std::span<const Work> work, std::span<std::byte> filler,
                           Stream stream) override {
    const ContextScope scope(context_);
    const OutsideCapture outside;
    // A flush takes the GPU longer than the host needs to queue what follows it. So after a head
    // start, the GPU never waits for the host between two events.
    constexpr int head_start = 4;
    const auto flush = [&] {
      check(driver().cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(filler.data()), 0, filler.size(),
                                     stream),
            "flushing L2");
    };
    const std::vector<Stopwatch> watches(work.size());
    for (int i = 0; i < head_start; ++i) flush();
    for (std::size_t i = 0; i < work.size(); ++i) {
      flush();
      watches[i].time(work[i], stream);
    }
    synchronize(stream);
    std::vector<double> seconds(work.size());
    std::ranges::transform(watches, seconds.begin(), &Stopwatch::seconds);
    return seconds;
  }

  void synchronize() override { memory_->synchronize(); }
  void synchronize(Stream stream) override {
    const ContextScope scope(context_);
    const OutsideCapture outside;
    check(driver().cuStreamSynchronize(stream), "waiting for a stream");
  }

  std::int64_t* random_state() override { return static_cast<std::int64_t*>(random_state_.get()); }

  std::shared_ptr<void> allocate_pinned(std::size_t bytes) override {
    if (&primary_ != this) return primary_.allocate_pinned(bytes);  // which is never destroyed
    const ContextScope scope(context_);
    const OutsideCapture outside;
    void* data = nullptr;
    check(
        driver().cuMemHostAlloc(&data, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
        fmt::format("pinning {} bytes", bytes));
    return {data, [context = context_](void* pinned) {
              const ContextScope current(context);
              const OutsideCapture allowed;
              driver().cuMemFreeHost(pinned);
            }};
  }
  Stream new_stream() override {
    const ContextScope scope(context_);
    const OutsideCapture outside;
    return create_stream();
  }
  Event record(Stream stream) override {
    const ContextScope scope(context_);
    auto event = create_event(CU_EVENT_DISABLE_TIMING);
    check(driver().cuEventRecord(event.get(), stream), "recording an event");
    return event;
  }
  void queue_wait(const Event& event, Stream stream) override {
    const ContextScope scope(context_);
    check(driver().cuStreamWaitEvent(stream, static_cast<CUevent>(event.get()), 0),
          "ordering two streams");
  }
  void wait(const Event& event) override {
    const ContextScope scope(context_);
    const OutsideCapture outside;
    check(driver().cuEventSynchronize(static_cast<CUevent>(event.get())), "waiting for an event");
  }

 private:
  /// Modules are never unloaded, because a captured graph does not keep its kernels alive.
  CUfunction function_of(const Cubin& cubin, const KernelCall& call) {
    const std::scoped_lock lock(loading_);
    CUmodule& module = modules_[&cubin];
    if (module == nullptr) {
      CUmodule loaded = nullptr;
      check(driver().cuModuleLoadData(&loaded, cubin.code.data()), "loading a kernel");
      module = loaded;
    }
    CUfunction function = nullptr;
    check(driver().cuModuleGetFunction(&function, module, call.entry.name.c_str()),
          "finding a kernel");
    const int static_bytes = cubin.facts.static_shared_bytes;
    if (static_bytes + call.launch.shared_bytes > shared_bytes_without_opt_in) {
      // The most there is, since other plans launch the same kernel with other sizes.
      check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        gpu_.shared_bytes_per_block - static_bytes),
            "allowing a kernel more shared memory");
    }
    return function;
  }

  Gpu gpu_;
  CUcontext context_;
  CudaDevice& primary_;
  CUstream own_stream_;           // non-blocking, so that using it disturbs no capture
  MemoryPool* memory_ = nullptr;  // never destroyed
  Cublas cublas_;
  Cub cub_;
  std::shared_ptr<void> random_state_;
  std::mutex loading_;
  std::unordered_map<const Cubin*, CUmodule> modules_;
  CUfunction condition_setter_ = nullptr;
};

CudaDevice* start_primary(int index) {
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, index), "finding the GPU");
  const Gpu gpu = describe_gpu(device);
  if (gpu.capability < 80) {
    fail("cuda:{} ({}) has compute capability {:.1f}, and 8.0 (Ampere) is needed", index, gpu.name,
         gpu.capability / 10.0);
  }
  CUcontext context = nullptr;
  check(driver().cuDevicePrimaryCtxRetain(&context, device), "starting the GPU");
  const ContextScope scope(context);
  const OutsideCapture outside;
  return new CudaDevice(index, device, gpu, nullptr);
}

int count_devices() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "counting GPUs");
  return std::min(count, max_gpus);
}

CUdevice current_gpu() {
  CUdevice current = 0;
  check(driver().cuCtxGetDevice(&current), "asking for the current GPU");
  return current;
}

constinit std::mutex starting;  // also guards `in_other_contexts`
constinit std::array<std::atomic<CudaDevice*>, max_gpus> primaries{};

/// Their owners may destroy these contexts, and a new one may then get the same handle.
using ContextKey = std::pair<CUcontext, unsigned long long>;
std::map<ContextKey, CudaDevice*>& in_other_contexts() {
  static auto& devices = *new std::map<ContextKey, CudaDevice*>;
  return devices;
}

ContextKey key_of_context(CUcontext context) {
  unsigned long long id = 0;
  check(driver().cuCtxGetId(context, &id), "asking about the current context");
  return {context, id};
}

CudaDevice& primary_device(int index) {
  if (CudaDevice* started = index < max_gpus ? primaries[index].load() : nullptr) return *started;
  if (const int count = count_devices(); index >= count) {
    fail("there is no cuda:{}: the driver offers {} GPUs", index, count);
  }
  const std::scoped_lock lock(starting);
  if (primaries[index] == nullptr) primaries[index] = start_primary(index);
  return *primaries[index];
}

}  // namespace

Device& device(int index) {
  CUcontext context = current_context();  // throws in a forked child
  CudaDevice& primary = primary_device(index);
  if (context == primary.context() || context == nullptr || current_gpu() != index) return primary;
  const std::scoped_lock lock(starting);
  CudaDevice*& its = in_other_contexts()[key_of_context(context)];
  if (its == nullptr) {
    const OutsideCapture outside;
    its = new CudaDevice(index, current_gpu(), describe_gpu(current_gpu()), &primary);
  }
  return *its;
}

CUcontext context_of(int index) { return static_cast<CudaDevice&>(device(index)).context(); }

std::vector<Device*> started_devices() {
  std::vector<Device*> started;
  if (forked_after_start()) return started;
  const std::scoped_lock lock(starting);
  for (Device* device : primaries) {
    if (device != nullptr) started.push_back(device);
  }
  if (in_other_contexts().empty()) return started;
  // The current context may have been destroyed, and then has no id.
  ContextKey key{};
  if (driver().cuCtxGetCurrent(&key.first) != CUDA_SUCCESS || key.first == nullptr ||
      driver().cuCtxGetId(nullptr, &key.second) != CUDA_SUCCESS) {
    return started;
  }
  const auto found = in_other_contexts().find(key);
  if (found != in_other_contexts().end() && found->second != nullptr)
    started.push_back(found->second);
  return started;
}

}  // namespace cuda

int gpu_count() {
  try {
    return cuda::count_devices();
  } catch (const Error&) {
    return 0;
  }
}

Location default_location() {
  if (gpu_count() == 0) return Location::cpu();
  return Location::cuda(cuda::current_context() != nullptr ? cuda::current_gpu() : 0);
}

}  // namespace warpfuse
