#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "runnable.hpp"
#include "support.hpp"

namespace warpfuse::python {

void bind_chunked(nb::module_& module) {
  nb::class_<BoundChunker>(module, "Chunker")
      .def(
          "__init__",
          [](BoundChunker* self, int axis, std::optional<std::int64_t> memory_cap,
             std::optional<int> device) {
            new (self) BoundChunker{Chunker(axis, memory_cap),
                                    device ? std::optional(Location{*device}) : std::nullopt};
          },
          nb::arg(), nb::arg().none(), nb::arg().none());
  nb::class_<Chunks>(module, "Chunks", "How a `chunked` call is split.")
      .def_ro("count", &Chunks::count)
      .def_ro("length", &Chunks::length)
      .def_ro("halo", &Chunks::halo)
      .def_ro("programs", &Chunks::programs)
      .def_ro("device_bytes", &Chunks::device_bytes)
      .def_ro("uploaded_bytes", &Chunks::uploaded_bytes)
      .def("__repr__", [](const Chunks& self) {
        return fmt::format(
            "Chunks(count={}, length={}, halo={}, programs={}, device_bytes={}, uploaded_bytes={})",
            self.count, self.length, self.halo, self.programs, self.device_bytes,
            self.uploaded_bytes);
      });
}

}  // namespace warpfuse::python
