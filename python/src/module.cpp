#include <fmt/ranges.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "gil.hpp"
#include "tracing.hpp"
#include "warpfuse/runtime.hpp"

namespace warpfuse::python {
namespace {

void bind_types(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType", "The type of an array's elements.");
  for (const DType dtype : all_dtypes) dtypes.value(std::string(name(dtype)).c_str(), dtype);
  dtypes.def("__str__", [](DType dtype) { return std::string(name(dtype)); })
      .def("__repr__", [](DType dtype) { return fmt::format("warpfuse.{}", name(dtype)); });

  module.attr("max_rank") = max_rank;
  nb::class_<FloatInfo>(module, "FloatInfo")
      .def_ro("bits", &FloatInfo::bits)
      .def_ro("eps", &FloatInfo::eps)
      .def_ro("max", &FloatInfo::max)
      .def_ro("min", &FloatInfo::min)
      .def_ro("smallest_normal", &FloatInfo::smallest_normal)
      .def_ro("dtype", &FloatInfo::dtype);
  nb::class_<IntegerInfo>(module, "IntegerInfo")
      .def_ro("bits", &IntegerInfo::bits)
      .def_ro("max", &IntegerInfo::max)
      .def_ro("min", &IntegerInfo::min)
      .def_ro("dtype", &IntegerInfo::dtype);

  nb::class_<Spec>(module, "Spec", "Stands in for a row-major, aligned array where nothing runs.")
      .def_prop_ro("shape", [](const Spec& self) { return nb::tuple(nb::cast(self.shape)); })
      .def_ro("dtype", &Spec::dtype)
      .def("__repr__", [](const Spec& self) {
        return fmt::format("spec({}, {})", self.shape, name(self.dtype));
      });
  module.def(
      "spec",
      [](nb::handle shape, nb::handle dtype) { return spec(to_shape(shape), to_dtype(dtype)); },
      nb::arg("shape"), nb::arg("dtype") = float32,
      "Stands in for an array in `explain` and `precompile`.");
}

void bind_runtime(nb::module_& module) {
  nb::class_<Stats>(module, "Stats")
      .def_ro("compiles", &Stats::compiles)
      .def_ro("disk_hits", &Stats::disk_hits)
      .def_ro("launches", &Stats::launches)
      .def("__repr__", [](const Stats& self) {
        return fmt::format("Stats(compiles={}, disk_hits={}, launches={})", self.compiles,
                           self.disk_hits, self.launches);
      });
  module.def("stats", stats, "Counts since the process began.");
  module.def(
      "synchronize", nb::overload_cast<>(synchronize), nb::call_guard<Unlocked>(),
      "Waits for every GPU in use. Raises if an index was out of range in this thread's calls.");
  module.def(
      "seed",
      [](nb::handle value) {
        const std::int64_t number = to_integer(value);
        const Unlocked unlocked;
        seed(number);
      },
      nb::arg("value").none(),
      "Restarts the random numbers that are drawn with no seed of their own.");
  module.def("gpu_count", gpu_count, nb::call_guard<Unlocked>(),
             "How many GPUs the driver offers.");
  module.def("add_library_folder", add_library_folder);
}

}  // namespace
}  // namespace warpfuse::python

NB_MODULE(_core, module) {
  using namespace warpfuse::python;
  nb::set_leak_warnings(false);  // other libraries may hold our objects until the process ends
  const nb::exception<warpfuse::Error> error(module, "Error", PyExc_RuntimeError);
  prepare_for_exit();
  bind_types(module);
  bind_reports(module);
  bind_runtime(module);
  bind_kernels(module);
  bind_expr(module);
  bind_groups(module);
  bind_operations(module);
  bind_origins(module);
  bind_gradients(module);
  bind_programs(module);
  bind_chunked(module);
  bind_function(module);
  bind_guards(module);
}
