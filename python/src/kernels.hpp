#pragma once

#include <nanobind/nanobind.h>

namespace warpfuse::python {

/// Where compiled kernels are kept.
void bind_kernels(nanobind::module_& module);

}  // namespace warpfuse::python
