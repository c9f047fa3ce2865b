// The operands of a group's products, as their kernel finds them.
#pragma once

#include "kernels/matmul/product.hpp"
#include "kernels/tiled.hpp"
#include "lower/source.hpp"

namespace warpfuse {

/// See scales.cuh.
struct ScaleArray {
  Address address;
  Strides strides;
  int line_shift = 0, step_shift = 0;
};

struct TiledFactor : TiledArray {
  DType dtype{};
  std::optional<ScaleArray> scales;
};

/// One side at most has two.
struct Factors {
  std::vector<TiledFactor> left;
  std::vector<TiledFactor> right;
  std::optional<Address> control;

  explicit Factors(const Task& task);

  /// For (a b)^T = b^T a^T.
  void transpose();
  /// Adds them to a kernel's source and arguments.
  void describe(Source& source, const ProductShape& shape, const Tile& tile) const;

  std::int64_t bytes = 0;
};

}  // namespace warpfuse
