// Other libraries' arrays: recognising them, and describing their memory without a copy.
#pragma once

#include <dlpack/dlpack.h>

#include <memory_resource>
#include <string>
#include <vector>

#include "gil.hpp"
#include "warpfuse/tensor.hpp"

namespace warpfuse::python {

/// NumPy, PyTorch, CuPy, JAX or another DLPack producer. Never destroyed.
struct Library {
  nb::object adapter;  // a warpfuse._libraries.Library
  std::string name;
  bool has_streams = false;
  const DLPackExchangeAPI* torch = nullptr;  // only for PyTorch, whose calls run no Python
  nb::object forward_ad;                     // the module torch.autograd.forward_ad
  nb::object is_tracing, dispatch_modes;     // quick signs that PyTorch may be recording
  nb::object is_grad_enabled, is_autocasting;

  Stream current_stream(Location location) const;
  /// A recorder of PyTorch's operations would see the results allocated, but never written.
  void refuse_recording() const;
};

/// Null unless `object` is an array.
const Library* library_of(nb::handle object);
/// Of a PyTorch tensor.
bool requires_grad(nb::handle tensor);

/// The Python number in a NumPy scalar; any other object as it is.
nb::object unwrap_scalar(nb::handle object);
std::string class_name(nb::handle object);

/// What a call does with an array, which decides what is refused.
enum class Use {
  inspect,  // nothing runs
  read,
  write,   // the caller's `out=`
  fill,    // a result that was just allocated
  update,  // an input that a compiled graph overwrites, as autograd knows
};

/// Describes the arrays of one call, which the caller keeps alive. A tensor on PyTorch's meta
/// device has no location, as a Spec has none.
class Views {
 public:
  explicit Views(std::pmr::memory_resource* memory = std::pmr::get_default_resource())
      : dimensions_(memory), owners_(memory) {}

  ArrayView of(nb::handle array, const Library& library, Use use);

  /// PyTorch, once a tensor that requires gradients has been read.
  const Library* requiring_gradients = nullptr;

 private:
  ArrayView of_torch(nb::handle tensor, const Library& library, Use use);
  ArrayView of_meta(nb::handle tensor, const Library& library);
  ArrayView of_capsule(nb::handle capsule);
  ArrayView of_address(const nb::tuple& description);
  ArrayView kept(ArrayView view);
  std::span<const std::int64_t> keep(std::span<const std::int64_t> values);

  CallsPython calls_python_;  // as the whole call may, to trace or to allocate
  std::pmr::vector<std::pmr::vector<std::int64_t>> dimensions_;
  std::pmr::vector<nb::object> owners_;
};

/// Workspaces from PyTorch's caching allocator, on its current stream. It needs no GIL.
class TorchAllocator final : public Allocator {
 public:
  explicit TorchAllocator(const DLPackExchangeAPI* api) : api_(api) {}

  void* allocate(std::size_t bytes, Location location, Stream stream) override;
  void deallocate(void* data, std::size_t bytes, Location location,
                  Stream stream) noexcept override;

 private:
  const DLPackExchangeAPI* api_;
  std::vector<DLManagedTensorVersioned*> blocks_;
};

/// Raises `warpfuse.Error`, with a Python exception as its cause.
[[noreturn]] void fail_from(nb::python_error& cause, const std::string& message);

}  // namespace warpfuse::python
