#pragma once

#include <nanobind/nanobind.h>

namespace warpfuse::python {

void bind_reports(nanobind::module_& module);

}  // namespace warpfuse::python
