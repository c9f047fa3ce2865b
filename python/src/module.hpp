// The parts of `_core`. Each function adds one to the module.
#pragma once

#include <nanobind/nanobind.h>

namespace warpfuse::python {

namespace nb = nanobind;

void bind_chunked(nb::module_& module);
void bind_expr(nb::module_& module);
/// `Function`, the base class of what `jit` returns.
void bind_function(nb::module_& module);
void bind_gradients(nb::module_& module);
void bind_groups(nb::module_& module);
void bind_guards(nb::module_& module);
/// Where compiled kernels are kept.
void bind_kernels(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_origins(nb::module_& module);
void bind_programs(nb::module_& module);
void bind_reports(nb::module_& module);

}  // namespace warpfuse::python
