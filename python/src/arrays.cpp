#include "arrays.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <unordered_map>

#include "support.hpp"
#include "warpfuse/dlpack.hpp"

namespace warpfuse::python {
namespace {

nb::module_ adapters() { return nb::module_::import_("warpfuse._libraries"); }

nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

nb::object checked(PyObject* result) {
  if (result == nullptr) nb::raise_python_error();
  return nb::steal(result);
}

const Library* make_library(nb::handle adapter) {
  static auto& libraries = *new std::unordered_map<PyObject*, Library>;
  Library library{.adapter = nb::borrow(adapter),
                  .name = nb::cast<std::string>(adapter.attr("name")),
                  .has_streams = nb::cast<bool>(adapter.attr("has_streams"))};
  if (nb::hasattr(adapter, "exchange_api")) {
    const auto capsule = nb::cast<nb::capsule>(adapter.attr("exchange_api"));
    library.torch = static_cast<const DLPackExchangeAPI*>(capsule.data("dlpack_exchange_api"));
    library.forward_ad = adapter.attr("forward_ad");
    library.is_tracing = adapter.attr("is_tracing");
    library.dispatch_modes = adapter.attr("dispatch_modes");
    library.is_grad_enabled = adapter.attr("is_grad_enabled");
    library.is_autocasting = adapter.attr("is_autocasting");
    if (library.torch->header.version.major != DLPACK_MAJOR_VERSION) {
      fail("this PyTorch speaks DLPack {}, and Warpfuse speaks DLPack {}",
           library.torch->header.version.major, DLPACK_MAJOR_VERSION);
    }
  }
  return &libraries.try_emplace(adapter.ptr(), std::move(library)).first->second;
}

struct TypeInfo {
  const Library* library = nullptr;
  bool is_scalar = false;
};

TypeInfo classify(nb::handle object) {
  static auto& known = *new std::unordered_map<PyTypeObject*, TypeInfo>;
  static const nb::handle dlpack = interned("__dlpack__");
  static const nb::handle array_interface = interned("__array_interface__");
  PyTypeObject* type = Py_TYPE(object.ptr());
  if (const auto found = known.find(type); found != known.end()) return found->second;
  if (!_PyType_Lookup(type, dlpack.ptr()) && !_PyType_Lookup(type, array_interface.ptr()))
    return {};

  const nb::module_ module = adapters();
  TypeInfo info{.is_scalar = nb::cast<bool>(module.attr("is_scalar")(object))};
  if (!info.is_scalar) {
    const nb::object adapter = module.attr("library_of")(object);
    if (!adapter.is_none()) info.library = make_library(adapter);
  }
  Py_INCREF(type);  // so that no other type takes its address
  return known[type] = info;
}

const char* use_name(Use use) {
  return std::array{"inspect", "read", "write", "fill", "write"}[static_cast<int>(use)];
}

/// Whether the tensor means nothing but the numbers in its memory.
bool is_plain_tensor(nb::handle tensor, const Library& library) {
  static const nb::handle is_neg = interned("is_neg");
  static const nb::handle dual_level = interned("_current_level");
  return checked(PyObject_CallMethodNoArgs(tensor.ptr(), is_neg.ptr())).is(Py_False) &&
         nb::cast<int>(nb::getattr(library.forward_ad, dual_level)) < 0;
}

/// PyTorch adds a tensor's offset to the null pointer of a storage that has no memory.
bool is_only_an_offset(const ArrayView& view, nb::handle tensor) {
  static const nb::handle storage_offset = interned("storage_offset");
  // Asking takes a while, and most memory lies higher than any offset reaches.
  const auto address = reinterpret_cast<std::uintptr_t>(view.data);
  if (address >> 44 != 0) return false;
  const nb::object offset = checked(PyObject_CallMethodNoArgs(tensor.ptr(), storage_offset.ptr()));
  return address == nb::cast<std::uintptr_t>(nb::int_(offset)) * itemsize(view.dtype);
}

}  // namespace

const Library* library_of(nb::handle object) { return classify(object).library; }

bool requires_grad(nb::handle tensor) {
  static const nb::handle attribute = interned("requires_grad");
  return nb::getattr(tensor, attribute).is(Py_True);
}

nb::object unwrap_scalar(nb::handle object) {
  if (!classify(object).is_scalar) return nb::borrow(object);
  return adapters().attr("to_number")(object);
}

std::string class_name(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

void fail_from(nb::python_error& cause, const std::string& message) {
  const nb::object error = nb::module_::import_("warpfuse._core").attr("Error");
  if (cause.matches(error) || !cause.matches(PyExc_Exception)) throw std::move(cause);
  // PyTorch appends a C++ stack trace.
  const nb::object first_line = nb::str(cause.value()).attr("partition")("\n")[0];
  nb::raise_from(cause, error, "%s: %S", message.c_str(), first_line.ptr());
}

Stream Library::current_stream(Location location) const {
  if (location.is_cpu() || !has_streams) return nullptr;
  if (torch == nullptr) {
    return reinterpret_cast<Stream>(
        nb::cast<std::uintptr_t>(adapter.attr("current_stream")(location.device)));
  }
  void* stream = nullptr;
  if (torch->current_work_stream(kDLCUDA, location.device, &stream) != 0) nb::raise_python_error();
  return static_cast<Stream>(stream);
}

void Library::refuse_recording() const {
  if (torch != nullptr && (is_tracing().is(Py_True) || nb::cast<int>(dispatch_modes()) > 0)) {
    adapter.attr("refuse_recording")();
  }
}

ArrayView Views::of(nb::handle array, const Library& library, Use use) {
  ArrayView view;
  try {
    if (library.torch != nullptr) {
      view = of_torch(array, library, use);
    } else {
      const nb::object exported = library.adapter.attr("export")(array, use_name(use));
      owners_.push_back(exported);
      view = nb::isinstance<nb::tuple>(exported) ? of_address(nb::borrow<nb::tuple>(exported))
                                                 : of_capsule(exported);
    }
  } catch (nb::python_error& cause) {
    fail_from(cause, fmt::format("cannot get at the memory of a {}", class_name(array)));
  }
  if (view.data == nullptr && std::ranges::count(view.shape, 0) == 0) {
    fail("this {} has no memory of its own", class_name(array));
  }
  if (use == Use::fill) view.read_only = false;
  return view;
}

ArrayView Views::of_torch(nb::handle tensor, const Library& library, Use use) {
  if (use != Use::fill && requires_grad(tensor)) {
    if (use != Use::write) {
      requiring_gradients = &library;
    } else if (library.is_grad_enabled().is(Py_True)) {
      fail("out= is a tensor that autograd tracks, and it would miss the write");
    }
  }
  static const nb::handle is_meta = interned("is_meta");
  if (nb::getattr(tensor, is_meta).is(Py_True)) return of_meta(tensor, library);
  if (use != Use::inspect && use != Use::fill && !is_plain_tensor(tensor, library)) {
    tensor = owners_.emplace_back(library.adapter.attr("export")(tensor, use_name(use)));
  }
  DLTensor described;
  if (library.torch->dltensor_from_py_object_no_sync(tensor.ptr(), &described) != 0) {
    nb::raise_python_error();
  }
  ArrayView view = kept(view_dlpack(described));
  if (is_only_an_offset(view, tensor)) view.data = nullptr;
  return view;
}

ArrayView Views::of_meta(nb::handle tensor, const Library& library) {
  const nb::object description = library.adapter.attr("describe")(tensor);
  return {.data = tensor.ptr(),  // its identity, so that it can be both an input and out=
          .dtype = nb::cast<DType>(description[0]),
          .shape = keep(nb::cast<Shape>(description[1])),
          .strides = keep(nb::cast<Strides>(description[2]))};
}

// The capsule is only borrowed: it stays unconsumed, so its own destructor frees the tensor.
ArrayView Views::of_capsule(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    return kept(view_dlpack(*static_cast<const DLManagedTensor*>(managed)));
  }
  const auto* managed = static_cast<const DLManagedTensorVersioned*>(
      PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (managed == nullptr) nb::raise_python_error();
  ArrayView view = kept(view_dlpack(*managed));
  // What is written to a copy would be lost.
  view.read_only |= (managed->flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0;
  return view;
}

// See `Memory` in _libraries.py.
ArrayView Views::of_address(const nb::tuple& description) {
  return {.data = reinterpret_cast<void*>(nb::cast<std::uintptr_t>(description[1])),
          .dtype = nb::cast<DType>(description[2]),
          .shape = keep(nb::cast<Shape>(description[3])),
          .strides = keep(nb::cast<Strides>(description[4])),
          .location = Location{nb::cast<int>(description[5])},
          .read_only = nb::cast<bool>(description[6])};
}

// The producer's own shape and strides may change once the GIL is released.
ArrayView Views::kept(ArrayView view) {
  view.shape = keep(view.shape);
  view.strides = keep(view.strides);
  return view;
}

std::span<const std::int64_t> Views::keep(std::span<const std::int64_t> values) {
  return dimensions_.emplace_back(values.begin(), values.end());
}

void* TorchAllocator::allocate(std::size_t bytes, Location location, Stream /*stream*/) {
  auto length = static_cast<std::int64_t>(bytes);
  DLTensor prototype{
      .device = {kDLCUDA, location.device}, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &length};
  DLManagedTensorVersioned* block = nullptr;
  std::string reason;
  const auto set_error = [](void* context, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(context) = message;
  };
  if (api_->managed_tensor_allocator(&prototype, &block, &reason, set_error) != 0) {
    fail("cannot allocate a workspace of {} bytes on {}: {}", bytes, name(location), reason);
  }
  blocks_.push_back(block);
  return view_dlpack(block->dl_tensor).data;
}

void TorchAllocator::deallocate(void* data, std::size_t /*bytes*/, Location /*location*/,
                                Stream /*stream*/) noexcept {
  const auto found = std::ranges::find(
      blocks_, data, [](const auto* block) { return view_dlpack(block->dl_tensor).data; });
  (*found)->deleter(*found);
  blocks_.erase(found);
}

}  // namespace warpfuse::python
