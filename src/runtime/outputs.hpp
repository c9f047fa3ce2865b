// The tensors that a typed C++ call writes.
#pragma once

#include <vector>

#include "warpfuse/arguments.hpp"
#include "warpfuse/program.hpp"

namespace warpfuse::detail {

enum class FreshOutputs { where_the_call_runs, on_the_host };

/// The caller's outputs, or else fresh ones, which `arguments` then points to.
std::vector<Tensor> outputs_of(const Program& program, Arguments& arguments, FreshOutputs fresh);

}  // namespace warpfuse::detail
