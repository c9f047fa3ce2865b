#include "warpfuse/tensor.hpp"

#include <fmt/ranges.h>

#include "cuda/nccl.hpp"
#include "device/device.hpp"
#include "runtime/faults.hpp"
#include "runtime/layout.hpp"
#include "runtime/location.hpp"
#include "support.hpp"
#include "warpfuse/jit.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

Shape checked(std::string_view operation, Shape shape) {
  check_shape(operation, shape);
  return shape;
}

/// Uninitialised, and as good on one stream as on another.
Tensor unordered(const Shape& shape, DType dtype, Location location) {
  if (location.is_cpu()) return Tensor::empty(shape, dtype, location);
  const std::size_t bytes = element_count(shape) * itemsize(dtype);
  Device& device = *device_at(location);
  const auto owner = bytes > 0 ? device.allocate_unordered(bytes) : nullptr;
  return Tensor::wrap(owner.get(), shape, dtype, location, {}, owner);
}

void wait_for(Location location) {
  Device* device = device_at(location);
  if (device == nullptr) return;
  device->synchronize();
  cuda::inspect_transports();
  collect_faults(device);
}

/// Casts and rearranges within one device.
void convert(const Tensor& from, const Tensor& to) {
  if (from.location().is_cpu()) {
    const Expr input(make_node(kind::Input{0}, from.dtype(), from.shape()));
    const ArrayView source = from.array_view();
    const ArrayView target = to.array_view();
    return evaluate_on_host({{from.spec()}, 0, {astype(input, to.dtype()).node()}},
                            {.inputs = {&source, 1}, .outputs = {&target, 1}});
  }
  static const auto& cast = *new auto(jit([](Expr x, DType dtype) { return astype(x, dtype); }));
  cast(from, to.dtype(), out(to));
  wait_for(to.location());
}

}  // namespace

std::string name(Location location) {
  return location.is_cpu() ? "cpu" : fmt::format("cuda:{}", location.device);
}

Tensor::Tensor(void* data, Shape shape, DType dtype, Location location, Strides strides,
               std::shared_ptr<void> owner)
    : data_(data),
      dtype_(dtype),
      location_(location.is_cpu() ? Location::cpu() : location),
      shape_(std::move(shape)),
      strides_(strides.empty() ? row_major_strides(shape_) : std::move(strides)),
      owner_(std::move(owner)) {}

Tensor Tensor::empty(Shape shape, DType dtype, Location location, const Options& options) {
  check_shape("Tensor::empty", shape);
  const std::size_t bytes = element_count(shape) * itemsize(dtype);
  auto owner = bytes > 0 ? allocate(bytes, location, options) : nullptr;
  void* data = owner.get();
  return {data, std::move(shape), dtype, location, {}, std::move(owner)};
}

Tensor Tensor::wrap(void* data, Shape shape, DType dtype, Location location, Strides strides,
                    std::shared_ptr<void> owner) {
  Tensor tensor(data, checked("Tensor::wrap", std::move(shape)), dtype, location,
                std::move(strides), std::move(owner));
  if (!extent(tensor.array_view()).empty() && data == nullptr) {
    fail("Tensor::wrap: a null address for the shape {}", tensor.shape_);
  }
  return tensor;
}

Tensor Tensor::wrap(const void* data, Shape shape, DType dtype, Location location, Strides strides,
                    std::shared_ptr<void> owner) {
  Tensor tensor = wrap(const_cast<void*>(data), std::move(shape), dtype, location,
                       std::move(strides), std::move(owner));
  tensor.read_only_ = true;
  return tensor;
}

Tensor Tensor::from_host(const void* values, std::size_t count, DType given, Shape shape,
                         DType dtype, Location location) {
  if (std::cmp_not_equal(element_count(checked("Tensor::from", shape)), count)) {
    fail("Tensor::from: {} values do not fill the shape {}", count, shape);
  }
  Tensor tensor = unordered(shape, dtype, location);
  tensor.copy_from(wrap(values, std::move(shape), given, Location::cpu()));
  return tensor;
}

Tensor Tensor::view(Shape shape, Strides strides, std::int64_t offset) const {
  Tensor result(data_, checked("view", std::move(shape)), dtype_, location_, std::move(strides),
                owner_);
  result.read_only_ = read_only_;
  const Extent inner = extent(result.array_view());
  if (inner.empty()) return result;
  const Extent outer = extent(array_view());
  const int element = itemsize(dtype_);
  if (offset < (outer.begin - inner.begin) / element ||
      offset > (outer.end - inner.end) / element) {
    fail("view: shape {}, strides {} and offset {} reach outside a tensor of shape {}, strides {}",
         result.shape_, result.strides_, offset, shape_, strides_);
  }
  result.data_ = static_cast<std::byte*>(data_) + offset * element;
  return result;
}

Tensor Tensor::to(Location location) const {
  Tensor copy = unordered(shape_, dtype_, location);
  copy.copy_from(*this);
  return copy;
}

void Tensor::copy_from(const Tensor& source) const {
  if (source.shape_ != shape_) fail("copy_from: shape {} into shape {}", source.shape_, shape_);
  if (read_only_) fail("copy_from: the tensor is read-only");
  if (overlaps_itself(array_view())) {
    fail("copy_from: the tensor overlaps itself: shape {}, strides {}", shape_, strides_);
  }
  wait_for(source.location_);
  if (location_ != source.location_) wait_for(location_);
  if (size() == 0) return;
  if (location_ == source.location_) return convert(source, *this);

  // One GPU may have no access to another's pool.
  if (!location_.is_cpu() && !source.location_.is_cpu())
    return copy_from(source.to(Location::cpu()));

  // Only plain bytes cross. The CPU does the cast, since that compiles nothing.
  const DType crossing = source.location_.is_cpu() ? dtype_ : source.dtype_;
  const auto plain = [&](const Tensor& tensor) {
    const bool is_plain = tensor.dtype_ == crossing && is_row_major(tensor.array_view());
    return is_plain ? tensor : unordered(shape_, crossing, tensor.location_);
  };
  const Tensor sent = plain(source);
  const Tensor received = plain(*this);
  if (sent.data_ != source.data_) convert(source, sent);
  device_at(location_.is_cpu() ? source.location_ : location_)
      ->copy(received.data_, sent.data_, size() * itemsize(crossing));
  if (received.data_ != data_) convert(received, *this);
}

}  // namespace warpfuse
