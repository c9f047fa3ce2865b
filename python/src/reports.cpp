#include <fmt/ranges.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "gil.hpp"
#include "report/report.hpp"
#include "report/text.hpp"
#include "warpfuse/report.hpp"

namespace warpfuse::python {
namespace {

/// `Gpu` and the functions are for the `warpfuse` command and the back end.
void bind_gpus(nb::module_& module) {
  nb::class_<Ceilings>(module, "Ceilings", "The most that a GPU does in a second.")
      .def_ro("bytes", &Ceilings::bytes)
      .def_ro("tensor_flops", &Ceilings::tensor_flops)
      .def_ro("float32_flops", &Ceilings::float32_flops)
      .def_ro("float64_flops", &Ceilings::float64_flops)
      .def_ro("origin", &Ceilings::origin)
      .def("__repr__", [](const Ceilings& self) { return to_string(self); });
  nb::class_<Gpu>(module, "Gpu")
      .def_ro("name", &Gpu::name)
      .def_ro("sm_count", &Gpu::sm_count)
      .def_ro("threads_per_sm", &Gpu::threads_per_sm)
      .def_ro("shared_bytes_per_block", &Gpu::shared_bytes_per_block)
      .def_ro("l2_bytes", &Gpu::l2_bytes)
      .def_ro("memory_bytes", &Gpu::memory_bytes)
      .def_ro("ceilings", &Gpu::ceilings)
      .def_prop_ro("architecture", &Gpu::architecture)
      .def_prop_ro("has_tcgen05", &Gpu::has_tcgen05);
  module.def("named_gpu", [](const std::string& name) { return named_gpu(name); });
  module.def(
      "measured_gpu", [](unsigned short index) { return as_measured(Location::cuda(index)); },
      nb::call_guard<Unlocked>());
  module.def(
      "known_gpu", [](unsigned short index) { return as_known(*device_at(Location::cuda(index))); },
      nb::call_guard<Unlocked>());
  module.def("scaled", [](double value, const std::string& unit) { return scaled(value, unit); });
}

}  // namespace

void bind_reports(nb::module_& module) {
  bind_gpus(module);
  nb::class_<Origin>(module, "Origin", "Where the user's code asked for an operation.")
      .def_ro("module", &Origin::module)
      .def_ro("file", &Origin::file)
      .def_ro("line", &Origin::line)
      .def("__repr__", [](const Origin& self) { return to_string(self); });
  nb::class_<StepReport>(module, "Step", "One launch of a plan.")
      .def_ro("family", &StepReport::family)
      .def_ro("operations", &StepReport::operations)
      .def_ro("reason", &StepReport::reason)
      .def_ro("reads", &StepReport::reads)
      .def_ro("writes", &StepReport::writes)
      .def_ro("origins", &StepReport::origins)
      .def_ro("kernel", &StepReport::kernel)
      .def_ro("bytes", &StepReport::bytes)
      .def_ro("flops", &StepReport::flops)
      .def_ro("precision", &StepReport::precision)
      .def_ro("skipped", &StepReport::skipped)
      .def_ro("sent_bytes", &StepReport::sent_bytes)
      .def_ro("nvlink_seconds", &StepReport::nvlink_seconds)
      .def_ro("infiniband_seconds", &StepReport::infiniband_seconds)
      .def_ro("runs", &StepReport::runs)
      .def_ro("time_steps", &StepReport::time_steps)
      .def_ro("seconds", &StepReport::seconds)
      .def_ro("bound", &StepReport::bound)
      .def_ro("share", &StepReport::share)
      .def_ro("hints", &StepReport::hints)
      .def_ro("occupancy", &StepReport::occupancy)
      .def_ro("waves", &StepReport::waves)
      .def_ro("idle", &StepReport::idle)
      .def_ro("blocks", &StepReport::blocks)
      .def_ro("threads", &StepReport::threads)
      .def_ro("cluster", &StepReport::cluster)
      .def_ro("registers", &StepReport::registers)
      .def_ro("spill_bytes", &StepReport::spill_bytes)
      .def_ro("shared_bytes", &StepReport::shared_bytes)
      .def_ro("source", &StepReport::source)
      .def("__repr__", [](const StepReport& step) {
        return fmt::format("Step({}: {})", step.family, fmt::join(step.operations, ", "));
      });
  nb::class_<KeptValue>(module, "Kept", "An array that is kept for the backward pass.")
      .def_ro("name", &KeptValue::name)
      .def_ro("spec", &KeptValue::spec)
      .def_ro("extra_bytes", &KeptValue::extra_bytes)
      .def("__repr__", [](const KeptValue& self) {
        return fmt::format("Kept({}: {}{})", self.name, name(self.spec.dtype), self.spec.shape);
      });
  nb::class_<Report>(module, "Report", "What a call did on one GPU, or would do.")
      .def_ro("target", &Report::target)
      .def_ro("architecture", &Report::architecture)
      .def_ro("steps", &Report::steps)
      .def_ro("workspace_bytes", &Report::workspace_bytes)
      .def_ro("kept", &Report::kept)
      .def_prop_ro("backward", [](const Report& self) { return self.backward.get(); })
      .def_ro("ceilings", &Report::ceilings)
      .def_ro("measured", &Report::measured)
      .def_ro("made_up_inputs", &Report::made_up_inputs)
      .def_prop_ro("seconds", &Report::seconds)
      .def_prop_ro("share", &Report::share)
      .def("svg", &Report::svg, "The roofline, with a point for each step of both passes.")
      .def("_repr_html_",
           [](const Report& self) {
             return fmt::format("{}<pre>{}</pre>", self.svg(), escaped(to_string(self)));
           })
      .def("__repr__", [](const Report& report) { return to_string(report); });
  module.def("roofline_svg", roofline_svg, nb::arg("reports"),
             "One roofline, with a point for each pair of a name and a report.");
}

}  // namespace warpfuse::python
