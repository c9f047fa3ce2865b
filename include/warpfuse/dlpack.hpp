// DLPack tensors. These are templates so that they read the structs of the caller's own dlpack.h,
// of any release, and Warpfuse needs none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "warpfuse/error.hpp"
#include "warpfuse/tensor.hpp"

namespace warpfuse {

/// `DLTensor`.
template <class T>
concept PlainDLPack = requires(T tensor) { tensor.byte_offset; };
/// `DLManagedTensor` or `DLManagedTensorVersioned`.
template <class T>
concept ManagedDLPack = PlainDLPack<decltype(T::dl_tensor)>;

namespace detail {

// Each throws for what Warpfuse does not support.
void check_dlpack_version(std::uint32_t major);
std::size_t dlpack_rank(int ndim, const std::int64_t* shape);
DType dlpack_dtype(int code, int bits, int lanes);
Location dlpack_location(int device_type, int device_id);

Tensor wrap(const ArrayView& array, std::shared_ptr<void> owner);

}  // namespace detail

/// Describes `tensor`, whose shape and strides it points to.
ArrayView view_dlpack(const PlainDLPack auto& tensor) {
  const std::size_t rank = detail::dlpack_rank(tensor.ndim, tensor.shape);
  auto* const base = static_cast<std::byte*>(tensor.data);
  return {.data = base == nullptr ? nullptr : base + tensor.byte_offset,
          .dtype = detail::dlpack_dtype(tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes),
          .shape = {tensor.shape, rank},
          .strides = {tensor.strides, tensor.strides == nullptr ? 0 : rank},
          .location = detail::dlpack_location(tensor.device.device_type, tensor.device.device_id)};
}

ArrayView view_dlpack(const ManagedDLPack auto& managed) {
  if constexpr (requires { managed.version; }) {
    constexpr std::uint64_t read_only_flag = 1;
    detail::check_dlpack_version(managed.version.major);  // another may have another layout
    ArrayView view = view_dlpack(managed.dl_tensor);
    view.read_only = (managed.flags & read_only_flag) != 0;
    return view;
  } else {
    return view_dlpack(managed.dl_tensor);
  }
}

/// The same memory as `tensor`, with no copy. The result keeps `owner` alive.
Tensor from_dlpack(const PlainDLPack auto& tensor, std::shared_ptr<void> owner = nullptr) {
  return detail::wrap(view_dlpack(tensor), std::move(owner));
}

/// Takes `managed` over. Its deleter runs once: when the last Tensor on the memory goes, or at once
/// if this throws.
template <ManagedDLPack Managed>
Tensor from_dlpack(Managed* managed) {
  if (managed == nullptr) throw Error("from_dlpack: the tensor is null");
  const std::shared_ptr<void> owner(managed, [](Managed* self) {
    if (self->deleter != nullptr) self->deleter(self);
  });
  return detail::wrap(view_dlpack(*managed), owner);
}

}  // namespace warpfuse
