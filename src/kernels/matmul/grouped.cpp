// Grouped GEMMs, whose groups only the GPU knows, as array math and tables.
#include "kernels/matmul/rewrites.hpp"

#include <algorithm>

#include "kernels/matmul/kernel.hpp"
#include "math/internal_math.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The rows after the last group are one more group. Tiles past those have no rows.
///
/// Ends that are out of order have been reported, and need only stay within the rows.
struct GroupTiles {
  Expr group, first, end;
};

GroupTiles tiles_of(const Expr& given_ends, std::int64_t rows, std::int64_t height) {
  const Expr bounds = concat({zeros({1}, int32), given_ends, full({1}, rows, int32)});
  const Expr starts = bounds[Slice{0, -1}], ends = bounds[Slice{1}];
  const Expr counts = floor_divide(maximum(ends - starts, 0) + (height - 1), height);
  const Expr number = arange(counts.size());
  const Expr running = sum_in_type(where(number <= expand_dims(number, 1), counts, 0), 1);

  const Expr tile = astype(arange(most_group_tiles(rows, given_ends.size(), height)), int32);
  const Expr is_before = running <= expand_dims(tile, 1);
  const Expr group = sum_in_type(astype(is_before, int32), 1);
  const Expr earlier = max(where(is_before, running, 0), 1);
  const Expr end = ends.at(group).get(IndexMode::drop, 0);
  return {group, minimum(starts.at(group).get(IndexMode::drop, 0) + (tile - earlier) * height, end),
          end};
}

}  // namespace

std::int64_t most_group_tiles(std::int64_t rows, std::int64_t groups, std::int64_t height) {
  return std::min(ceil_div(rows, height) + groups, rows);
}

Expr kernel_table(const Product& product, int height) {
  const Expr& ends = *product.control;
  if (product.how.control == kind::Matmul::Control::groups_k) {
    const Expr starts = concat({zeros({1}, int32), ends[Slice{0, -1}]});
    return stack({starts, maximum(ends - starts, 0)}, 1);
  }
  const auto [group, first, end] = tiles_of(ends, rows_in(product.a.values), height);
  return stack({group, first, end}, 1);
}

/// With tiles as high as the mean group, there are at most twice as many as groups.
Expr as_batch(const Product& product, const Gpu& gpu) {
  const bool of_rows = product.how.control == kind::Matmul::Control::groups_rows;
  const Expr x = of_rows ? product.a.values : product.a.values.mT();
  const Expr& other = product.b.values;
  const std::int64_t rows = x.shape()[0], groups = product.control->size();
  const std::int64_t height = round_up(ceil_div(rows, groups), 8);
  const auto [group, first, end] = tiles_of(*product.control, rows, height);
  const Expr row = expand_dims(first, 1) + arange(height);
  const Expr picks = where((row < expand_dims(end, 1)) & expand_dims(group < groups, 1), row, -1);
  const auto pick = [](const Expr& from, const Expr& indices) {
    return from.at(indices).get(IndexMode::drop, 0);
  };
  const auto multiply = [&](const Expr& a, const Expr& b) {
    return as_kernel(Product{{}, product.dtype, {a}, {b}}.result(), gpu);
  };
  if (of_rows) {
    return zeros({rows, other.shape().back()}, product.dtype)
        .at(picks)
        .set(multiply(pick(x, picks), pick(other, group)), IndexMode::drop, true);
  }
  return zeros({groups, x.shape()[1], other.shape()[1]}, product.dtype)
      .at(group)
      .add(multiply(pick(x, picks).mT(), pick(other, picks)), IndexMode::drop);
}

}  // namespace warpfuse
