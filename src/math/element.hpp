#pragma once

#include <vector>

#include "warpfuse/expr.hpp"

namespace warpfuse {

/// One element of `array`, at scalar int64 coordinates that are in range. Where the array was
/// computed, this repeats its integer and logical math on scalars. So a mask that was built as
/// `arange(n)[:, None] >= arange(n)` becomes `i >= j`, which tells empty tiles from full ones and
/// reads no memory.
Expr element_of(const Expr& array, const std::vector<Expr>& at);
/// The same at many places, by repeating all its math. The coordinates are int64, of one shape.
Expr sample_of(const Expr& array, const std::vector<Expr>& at);

}  // namespace warpfuse
