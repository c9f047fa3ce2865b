// The operands of a group's products, as their kernel finds them.
#pragma once

#include "kernels/matmul/kernel.hpp"
#include "kernels/tiled.hpp"
#include "lower/source.hpp"

namespace warpfuse {

/// See scales.cuh.
struct ScaleArray {
  Address address;
  Strides strides;
  int line_shift = 0, step_shift = 0;
};

struct TiledOperand : TiledArray {
  DType dtype{};
  std::optional<ScaleArray> scales;
  const ImplicitPatches* patches = nullptr;
};

/// One side at most has two.
struct TiledOperands {
  std::vector<TiledOperand> left;
  std::vector<TiledOperand> right;
  std::optional<Address> control;

  explicit TiledOperands(const Task& task);

  /// For (a b)^T = b^T a^T.
  void transpose();
  /// Adds them to a kernel's source and arguments.
  void describe(Source& source, const MatmulShape& shape, const Tile& tile, const Gpu& gpu) const;

  std::int64_t bytes = 0;
};

}  // namespace warpfuse
