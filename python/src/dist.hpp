#pragma once

#include <nanobind/nanobind.h>

namespace warpfuse::python {

void bind_groups(nanobind::module_& module);

}  // namespace warpfuse::python
