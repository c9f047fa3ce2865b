// What a loop's step, while it is traced, does to random numbers.
#pragma once

#include <vector>

#include "warpfuse/expr.hpp"

namespace warpfuse::random {

/// The numbers of the steps that this thread is tracing, the outermost first.
std::vector<Expr>& step_numbers();

/// An int64 seed that is another in each of those steps. It is left alone by a loop whose number it
/// depends on already.
Expr for_each_step(const Expr& seed);

}  // namespace warpfuse::random
