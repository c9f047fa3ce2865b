// Memory: where it lies, where it comes from, and arrays in it.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "warpfuse/types.hpp"

struct CUstream_st;

namespace warpfuse {

/// A `cudaStream_t` or `CUstream`. Null is CUDA's legacy default stream.
using Stream = CUstream_st*;

struct Location {
  int device = -1;  // the CUDA device's number, or -1

  static constexpr Location cpu() { return {}; }
  static constexpr Location cuda(int device = 0) { return {device}; }
  constexpr bool is_cpu() const { return device < 0; }
  bool operator==(const Location&) const = default;
};

/// "cpu" or "cuda:0".
std::string name(Location location);
/// How many GPUs the driver offers; zero if there is no usable driver.
int gpu_count();
/// The calling thread's current GPU, or the CPU if there is no GPU.
Location default_location();

/// A source of memory for outputs and workspaces. It must outlive the tensors that it gave.
class Allocator {
 public:
  virtual ~Allocator() = default;
  /// At least 256-byte aligned, for work queued on `stream` from now on. `bytes` is never zero.
  /// May throw, or return null, when there is none.
  virtual void* allocate(std::size_t bytes, Location location, Stream stream) = 0;
  /// Takes `allocate`'s arguments. Work already queued on `stream` may still use the memory.
  virtual void deallocate(void* data, std::size_t bytes, Location location,
                          Stream stream) noexcept = 0;
};

struct Options {
  Stream stream = nullptr;
  Allocator* allocator = nullptr;  // null: Warpfuse's own pool
  bool deterministic = false;
  /// Runs attention and products in the kernels that every GPU from Ampere on has, even on Hopper.
  bool portable = false;
  /// Where a call runs if no array says: it has only Specs, or no arrays at all.
  std::optional<Location> location = std::nullopt;
};

/// Describes someone else's array for the length of one call.
struct ArrayView {
  void* data = nullptr;  // the element at coordinate zero
  DType dtype = float32;
  std::span<const std::int64_t> shape = {};
  std::span<const std::int64_t> strides = {};       // in elements; empty means row-major
  std::optional<Location> location = std::nullopt;  // none for a Spec
  bool read_only = false;
  const std::shared_ptr<void>* owner = nullptr;  // lets the pool see which streams use its memory

  static ArrayView of(const Spec& spec) { return {.dtype = spec.dtype, .shape = spec.shape}; }
};

/// The C++ types that are also element types.
template <class T>
concept Element = std::same_as<T, std::int8_t> || std::same_as<T, std::uint8_t> ||
                  std::same_as<T, std::int32_t> || std::same_as<T, std::int64_t> ||
                  std::same_as<T, float> || std::same_as<T, double>;

template <Element T>
constexpr DType dtype_of = std::same_as<T, std::int8_t>    ? int8
                           : std::same_as<T, std::uint8_t> ? uint8
                           : std::same_as<T, std::int32_t> ? int32
                           : std::same_as<T, std::int64_t> ? int64
                           : std::same_as<T, float>        ? float32
                                                           : float64;

/// An array in memory. Copies of a Tensor share that memory.
class Tensor {
 public:
  /// No elements.
  Tensor() = default;

  /// Row-major and uninitialised, for work queued on `options.stream` from now on.
  static Tensor empty(Shape shape, DType dtype = float32, Location location = {},
                      const Options& options = {});
  /// The caller's own memory. No strides means row-major. The tensor keeps `owner` alive.
  static Tensor wrap(void* data, Shape shape, DType dtype, Location location, Strides strides = {},
                     std::shared_ptr<void> owner = nullptr);
  /// The same, but read-only.
  static Tensor wrap(const void* data, Shape shape, DType dtype, Location location,
                     Strides strides = {}, std::shared_ptr<void> owner = nullptr);
  /// A copy of row-major `values`, cast to `dtype`.
  template <Element T>
  static Tensor from(const std::vector<T>& values, Shape shape, DType dtype = dtype_of<T>,
                     Location location = {}) {
    return from_host(values.data(), values.size(), dtype_of<T>, std::move(shape), dtype, location);
  }

  void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  const Strides& strides() const { return strides_; }
  Location location() const { return location_; }
  bool read_only() const { return read_only_; }
  const std::shared_ptr<void>& owner() const { return owner_; }
  int ndim() const { return static_cast<int>(shape_.size()); }
  std::int64_t size() const { return element_count(shape_); }
  Spec spec() const { return {shape_, dtype_}; }
  ArrayView array_view() const {
    return {data_, dtype_, shape_, strides_, location_, read_only_, &owner_};
  }

  /// The same memory, from `offset` elements past `data()`. Throws if it reaches outside this
  /// tensor's first and last bytes. No strides means row-major.
  Tensor view(Shape shape, Strides strides = {}, std::int64_t offset = 0) const;

  // The copies below wait for all work on the GPUs involved, and are complete when they return.

  /// A row-major copy.
  Tensor to(Location location) const;
  /// Overwrites this tensor with one of the same shape, cast to this one's type.
  void copy_from(const Tensor& source) const;
  /// The elements in row-major order, cast to `T`.
  template <Element T = double>
  std::vector<T> to_vector() const {
    std::vector<T> values(size());
    wrap(values.data(), shape_, dtype_of<T>, Location::cpu()).copy_from(*this);
    return values;
  }

 private:
  Tensor(void* data, Shape shape, DType dtype, Location location, Strides strides,
         std::shared_ptr<void> owner);
  static Tensor from_host(const void* values, std::size_t count, DType given, Shape shape,
                          DType dtype, Location location);

  void* data_ = nullptr;
  DType dtype_ = float32;
  bool read_only_ = false;
  Location location_;
  Shape shape_ = {0};
  Strides strides_ = {1};
  std::shared_ptr<void> owner_;
};

}  // namespace warpfuse
