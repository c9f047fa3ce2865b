// Grouped products, whose groups only the GPU knows, as array math and tables.
#pragma once

#include "math/products.hpp"
#include "step/gpu.hpp"

namespace warpfuse {

/// The most tiles of `height` that it can take to cover `rows`, if no tile crosses a group's end.
std::int64_t most_group_tiles(std::int64_t rows, std::int64_t groups, std::int64_t height);

/// What matmul_block.cuh reads in place of the ends. For grouped rows, each tile's group, first row
/// and end row; for a grouped k, each group's start and length.
Expr kernel_table(const Product& product);

/// The product as a batch of plain ones, which any GPU runs.
Expr as_batch(const Product& product, const Gpu& gpu);

}  // namespace warpfuse
