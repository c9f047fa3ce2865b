// What the matmul family does to a graph, and what may join its groups.
#pragma once

#include "kernels/family.hpp"
#include "math/products.hpp"
#include "step/gpu.hpp"
#include "step/step.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {

Nodes expand_matmuls(const Nodes& traced, const Signature& signature, const Gpu& gpu);
/// Makes implicit products of the convolutions' Composites.
Nodes expand_convolutions(const Nodes& outputs, const Gpu& gpu);
/// Makes one product of several short ones that are added up.
Nodes join_summed_products(const Nodes& outputs);
/// A plain product, as a sum of its terms.
NodePtr as_sum(const Node& product);
/// Brings more of the graph within reach of an epilogue.
Nodes rewrite_for_epilogues(const Nodes& outputs, const Signature& signature, const Gpu& gpu);

std::string_view epilogue_refusal(const Group& group, const Joiner& root, const Gpu& gpu);
bool can_pair(const Group& group, const Node& product, const Broadcast& space,
              const std::function<Buffer(const Node*)>& planned);

/// None if the product is to be native, whatever its operands hold.
std::optional<Expr> emulated(const Product& product, const Signature& signature, const Gpu& gpu);

/// The most tiles of `height` that it can take to cover `rows`, if no tile crosses a group's end.
std::int64_t most_group_tiles(std::int64_t rows, std::int64_t groups, std::int64_t height);

/// What matmul_block.cuh reads in place of the ends. For grouped rows, each tile's group, first row
/// and end row; for a grouped k, each group's start and length.
Expr kernel_table(const Product& product, int height);

/// The product as a batch of plain ones, which any GPU runs.
Expr as_batch(const Product& product, const Gpu& gpu);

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
