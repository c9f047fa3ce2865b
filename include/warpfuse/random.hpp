// Counter-based random numbers (Philox 4x32-10): each element is a pure function of the seed, the
// counter and its row-major position. Both are integers, or integer arrays that broadcast to the
// shape. With no seed, each run draws new numbers, under CUDA graph replay too. With no
// counter, so does each step of `iterate`, seeded or not; elsewhere the counter is then 0.
#pragma once

#include <optional>

#include "warpfuse/expr.hpp"

namespace warpfuse::random {

/// An int64 scalar that is new on each run: the seed that is used when none is given.
Expr draw();

/// In [0, 1), with the same bits on every device.
Expr uniform(const Shape& shape, DType dtype = float32,
             const std::optional<Expr>& seed = std::nullopt,
             const std::optional<Expr>& counter = std::nullopt);
/// With mean 0 and variance 1.
Expr normal(const Shape& shape, DType dtype = float32,
            const std::optional<Expr>& seed = std::nullopt,
            const std::optional<Expr>& counter = std::nullopt);

}  // namespace warpfuse::random
