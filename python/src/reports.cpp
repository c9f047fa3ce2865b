#include "reports.hpp"

#include <fmt/ranges.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "warpfuse/report.hpp"

namespace warpfuse::python {

namespace nb = nanobind;

void bind_reports(nb::module_& module) {
  nb::class_<StepReport>(module, "Step", "One launch of a plan.")
      .def_ro("family", &StepReport::family)
      .def_ro("operations", &StepReport::operations)
      .def_ro("reason", &StepReport::reason)
      .def_ro("bytes", &StepReport::bytes)
      .def_ro("flops", &StepReport::flops)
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
  nb::class_<Report>(module, "Report", "What a call would do on one kind of GPU.")
      .def_ro("target", &Report::target)
      .def_ro("architecture", &Report::architecture)
      .def_ro("steps", &Report::steps)
      .def_ro("workspace_bytes", &Report::workspace_bytes)
      .def_ro("kept", &Report::kept)
      .def_prop_ro("backward", [](const Report& self) { return self.backward.get(); })
      .def("__repr__", [](const Report& report) { return to_string(report); });
}

}  // namespace warpfuse::python
