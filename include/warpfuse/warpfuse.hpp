// All of Warpfuse's public API.
#pragma once

#include "warpfuse/attention.hpp"
#include "warpfuse/dlpack.hpp"
#include "warpfuse/error.hpp"
#include "warpfuse/expr.hpp"
#include "warpfuse/gradients.hpp"
#include "warpfuse/iterate.hpp"
#include "warpfuse/jit.hpp"
#include "warpfuse/kernels.hpp"
#include "warpfuse/math.hpp"
#include "warpfuse/nn.hpp"
#include "warpfuse/precision.hpp"
#include "warpfuse/random.hpp"
#include "warpfuse/report.hpp"
#include "warpfuse/runtime.hpp"
#include "warpfuse/tensor.hpp"
#include "warpfuse/types.hpp"
