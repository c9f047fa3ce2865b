// Groups. _process_groups.py supplies what a process group does for CPU arrays.
#include <cstring>

#include "cuda/nccl.hpp"
#include "gil.hpp"
#include "support.hpp"
#include "warpfuse/dist.hpp"

namespace warpfuse::python {
namespace {

std::shared_ptr<dist::Transport> calling(nb::handle function, int size) {
  // A trace may be dropped by any thread, or after Python has ended.
  const std::shared_ptr<PyObject> kept(function.inc_ref().ptr(), [](PyObject* object) {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire locked;
    Py_DECREF(object);
  });
  return dist::host_transport(size, [kept](const dist::Transfer& transfer) {
    const Relocked locked;
    const auto memory = [](const std::byte* data, std::int64_t bytes) {
      return nb::steal(PyMemoryView_FromMemory(
          reinterpret_cast<char*>(const_cast<std::byte*>(data)), bytes, PyBUF_WRITE));
    };
    try {
      nb::handle(kept.get())(std::string(name(transfer.exchange)).c_str(), transfer.by,
                             transfer.dtype, memory(transfer.sent, transfer.sent_bytes),
                             memory(transfer.received, transfer.received_bytes));
    } catch (const nb::python_error& error) {
      fail("{}", nb::str(error.value()).c_str());
    }
  });
}

void make_group(dist::Group* self, int rank, int size, nb::handle on_host, nb::handle id, int gpu,
                double timeout) {
  dist::Ranks ranks = *dist::Group::spec(rank, size).ranks();
  if (!on_host.is_none()) ranks.on_host = calling(on_host, size);
  if (!id.is_none()) {
    dist::UniqueId bytes{};
    std::memcpy(bytes.data(), nb::cast<nb::bytes>(id).c_str(), bytes.size());
    ranks.gpu = Location::cuda(gpu);
    const Unlocked unlocked;
    ranks.on_gpu = cuda::nccl_transport(bytes, rank, size, ranks.gpu, dist::Seconds(timeout));
  }
  new (self) dist::Group(std::make_shared<dist::Ranks>(std::move(ranks)));
}

}  // namespace

void bind_groups(nb::module_& module) {
  nb::class_<dist::Group>(module, "Group")
      .def("__init__", make_group, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg(), nb::arg());
  module.def("require_nccl", cuda::require_nccl);
  module.def("unique_id", [] {
    const dist::UniqueId id = dist::unique_id();
    return nb::bytes(id.data(), id.size());
  });
}

}  // namespace warpfuse::python
