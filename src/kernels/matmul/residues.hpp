// float64 products from exact int8 ones, by the Chinese remainder theorem: Ozaki's second scheme.
#pragma once

#include "step/gpu.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {

struct Emulation {
  Expr values;
  Expr safe;  // if not, its products were skipped and `values` mean nothing
};

/// The operand that gates a product, for each element of `runs`.
inline Expr gates_for(const Expr& runs) { return astype(expand_dims(runs, -1), float32); }

inline Expr is_zero_or_within(const Expr& x, double low, double high) {
  return (x == 0) | ((abs(x) >= low) & (abs(x) <= high));
}

/// [batch, m, k] by the transpose of [batch, n, k], both best dense along k. Each result's typical
/// error is below 2^-bits of the sum of its terms' sizes.
Emulation by_residues(const Expr& a, const Expr& b, int bits, const Gpu& gpu);

}  // namespace warpfuse
