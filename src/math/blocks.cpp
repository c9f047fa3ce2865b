#include "math/blocks.hpp"

#include <algorithm>
#include <bit>

#include "support.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {

std::int64_t block_length(std::int64_t length, std::int64_t count) {
  return static_cast<std::int64_t>(
      std::bit_ceil<std::uint64_t>(ceil_div(length, std::max<std::int64_t>(count, 1))));
}

Blocks::Blocks(Shape shape, const Shape& block) : shape_(std::move(shape)) {
  for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
    const std::int64_t length = std::max<std::int64_t>(std::min(block[axis], shape_[axis]), 1);
    counts.push_back(ceil_div(shape_[axis], length));
    padded_.push_back(counts.back() * length);
    split_.push_back(counts.back());
    if (length == 1) continue;
    within.push_back(static_cast<int>(split_.size()));
    split_.push_back(length);
  }
}

Blocks Blocks::counted(const Shape& shape, const Shape& counts) {
  Shape block(shape.size());
  std::ranges::transform(shape, counts, block.begin(), block_length);
  return {shape, block};
}

Expr Blocks::split(const Expr& x) const {
  std::vector<std::pair<std::int64_t, std::int64_t>> widths;
  widths.reserve(shape_.size());
  for (int axis = 0; axis < x.ndim(); ++axis) widths.emplace_back(0, padded_[axis] - shape_[axis]);
  return reshape(padded_ == shape_ ? x : pad(x, widths), split_);
}

Expr Blocks::spread(const Expr& of_blocks) const {
  const Expr each = broadcast_to(expand_dims(reshape(of_blocks, counts), within), split_);
  std::vector<Index> kept;
  kept.reserve(shape_.size());
  for (const std::int64_t length : shape_) kept.emplace_back(Slice{0, length});
  return reshape(each, padded_).at(kept).get();
}

Expr spread_scales(const Expr& scales, const Shape& shape) {
  if (scales.size() == 1) return broadcast_to(reshape(scales, {}), shape);
  return element_count(shape) == 0 ? zeros(shape)
                                   : Blocks::counted(shape, scales.shape()).spread(scales);
}

/// Adding `x` to 2^53 times itself rounds it to the next power of two, or to zero if it is one.
Expr power_of_two_from(const Expr& x) {
  const Expr wide = astype(x, float64);
  const Expr step = (wide * 0x1p53 + wide) - wide * 0x1p53;
  return where(step == 0, wide, step);
}

}  // namespace warpfuse
