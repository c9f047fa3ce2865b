#pragma once

#include "plan/plan.hpp"

namespace warpfuse {

/// The library's product of float32 or float64, as a kernel that writes nothing if `gate` is zero.
Step gated_native_step(const MatmulCall& product, Address gate);

}  // namespace warpfuse
