// Arrays cut into blocks, with a scale for each.
#pragma once

#include <vector>

#include "warpfuse/expr.hpp"

namespace warpfuse {

/// The length of the blocks, if an axis has `count` of them. At most one power of two fits.
std::int64_t block_length(std::int64_t length, std::int64_t count);

/// An array's axes, each split in two: which block, and where in it.
class Blocks {
 public:
  Blocks(Shape shape, const Shape& block);
  /// With so many blocks along each axis, if a power of two gives that.
  static Blocks counted(const Shape& shape, const Shape& counts);

  Shape counts;
  std::vector<int> within;  // the axes of a block

  /// Zeros fill up the last blocks.
  Expr split(const Expr& x) const;
  /// Each element's value, from one for each block.
  Expr spread(const Expr& of_blocks) const;

 private:
  Shape shape_, padded_, split_;
};

/// Scales with more of their blocks told apart: each axis keeps its length or gets the values'.
Expr spread_scales(const Expr& scales, const Shape& shape);

/// The least power of two that is at least `x`, as a float64.
Expr power_of_two_from(const Expr& x);

}  // namespace warpfuse
