// float32 and float64 products on 16- and 8-bit tensor cores, as array math.
//
// Each is emulated only where a guard finds that as accurate as asked. The guard is more array
// math, and gates the products: either the emulation's are skipped, or the native one.
#pragma once

#include "math/products.hpp"
#include "step/step.hpp"

namespace warpfuse {

/// None if the product is to be native, whatever its operands hold.
std::optional<Expr> emulated(const Product& product, const Signature& signature, const Gpu& gpu);

}  // namespace warpfuse
