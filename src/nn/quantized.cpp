// Quantisation and scaled products, as array math.
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "graph/checks.hpp"
#include "graph/promotion.hpp"
#include "support.hpp"
#include "warpfuse/precision.hpp"

namespace warpfuse {
namespace {

/// An array's axes, each split in two: which block, and where in it.
class Blocks {
 public:
  Blocks(Shape shape, const Shape& block) : shape_(std::move(shape)) {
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

  Shape counts;
  std::vector<int> within;  // the axes of a block

  /// Zeros fill up the last blocks.
  Expr split(const Expr& x) const {
    std::vector<std::pair<std::int64_t, std::int64_t>> widths;
    widths.reserve(shape_.size());
    for (int axis = 0; axis < x.ndim(); ++axis)
      widths.emplace_back(0, padded_[axis] - shape_[axis]);
    return reshape(padded_ == shape_ ? x : pad(x, widths), split_);
  }

  /// Each element's value, from one for each block.
  Expr spread(const Expr& of_blocks) const {
    const Expr each = broadcast_to(expand_dims(reshape(of_blocks, counts), within), split_);
    std::vector<Index> kept;
    kept.reserve(shape_.size());
    for (const std::int64_t length : shape_) kept.emplace_back(Slice{0, length});
    return reshape(each, padded_).at(kept).get();
  }

 private:
  Shape shape_, padded_, split_;
};

Shape checked_block(const Shape& shape, const std::optional<Shape>& given) {
  if (!given) return shape;
  if (given->size() > shape.size()) {
    fail("quantize: a block of {} has more axes than the shape {}", *given, shape);
  }
  Shape block(shape.size() - given->size(), 1);
  for (const std::int64_t length : *given) {
    const std::int64_t whole = shape[block.size()];
    const bool is_whole = length == whole_axis || length == whole;
    if (!is_whole && (length < 1 || !std::has_single_bit<std::uint64_t>(length))) {
      fail("quantize: each length of the block {} must be a power of two, or -1 for a whole axis",
           *given);
    }
    block.push_back(is_whole ? whole : length);
  }
  return block;
}

/// The scale of each value. At most one power of two gives an axis so many blocks.
Expr scale_of_each(std::string_view operation, const Expr& values, const Expr& scales) {
  const auto refuse = [&] {
    fail(
        "{}: scales of {}{} do not fit values of shape {}: they must be floats, with one along "
        "each axis, or one for each block whose length is a power of two",
        operation, name(scales.dtype()), scales.shape(), values.shape());
  };
  if (!is_float(scales.dtype()) || (scales.ndim() != values.ndim() && scales.size() != 1)) refuse();
  if (scales.size() == 1) return broadcast_to(reshape(widened(scales), {}), values.shape());
  Shape block;
  for (int axis = 0; axis < values.ndim(); ++axis) {
    const std::int64_t count = std::max<std::int64_t>(scales.shape()[axis], 1);
    block.push_back(std::bit_ceil<std::uint64_t>(ceil_div(values.shape()[axis], count)));
  }
  const Blocks blocks(values.shape(), block);
  for (int axis = 0; axis < values.ndim(); ++axis) {
    const bool is_shared = scales.shape()[axis] == 1;  // even by no values
    if (!is_shared && scales.shape()[axis] != blocks.counts[axis]) refuse();
  }
  if (values.size() == 0) return zeros(values.shape());
  return blocks.spread(widened(scales));
}

/// Adding `x` to 2^53 times itself rounds it to the next power of two, or to zero if it is one.
Expr power_of_two_from(const Expr& x) {
  const Expr wide = astype(x, float64);
  const Expr step = (wide * 0x1p53 + wide) - wide * 0x1p53;
  return astype(where(step == 0, wide, step), float32);
}

/// One side of a scaled product. A scale that is the same all along k can wait for the epilogue,
/// which leaves the operand exact.
struct ScaledFactor {
  Expr operand;
  Expr later = 1.0;

  ScaledFactor(const Expr& values, const std::optional<Expr>& scales, int k_axis, DType dtype)
      : operand(values) {
    require_rank("scaled_matmul", values, 2);
    if (scales) {
      const Expr each = scale_of_each("scaled_matmul", values, *scales);
      if (scales->size() > 1 && scales->shape()[values.ndim() + k_axis] > 1) {
        operand = widened(values) * each;
      } else if (values.size() > 0) {
        later = k_axis == -1 ? each(ellipsis, Slice{0, 1}) : each(ellipsis, Slice{0, 1}, Slice{});
      }
    }
    operand = converted(operand, dtype);
  }
};

}  // namespace

std::pair<Expr, Expr> quantize(const Expr& x, DType dtype, const std::optional<Shape>& block,
                               bool power_of_two) {
  if (!is_float(x.dtype()) || (dtype != int8 && dtype != float8_e4m3fn && dtype != float8_e5m2)) {
    fail("quantize: it turns floats into an FP8 type or int8, not {} into {}", name(x.dtype()),
         name(dtype));
  }
  const Blocks blocks(x.shape(), checked_block(x.shape(), block));
  // Rounding has no slope. Passing one through would underflow wherever it is held in FP8.
  const Expr wide = stop_gradient(converted(x, float32));
  const Expr peak = max(abs(blocks.split(wide)), blocks.within);
  const double limit = dtype == int8 ? 127 : finfo(dtype).max;
  Expr scales = maximum(peak / limit, finfo(float32).smallest_normal);
  if (power_of_two) scales = power_of_two_from(scales);
  const Expr scaled = wide / blocks.spread(scales);
  return {astype(dtype == int8 ? round(scaled) : scaled, dtype), scales};
}

Expr dequantize(const Expr& values, const Expr& scales, DType dtype) {
  if (!is_float(dtype)) fail("dequantize: the result must be of floats, not {}", name(dtype));
  const Expr scale = scale_of_each("dequantize", values, scales);
  const Expr product = widened(values) * scale;
  // A value near the end of the range may have been rounded up past it.
  const double most = std::min(finfo(dtype).max, finfo(product.dtype()).max);
  const Expr is_finite = isfinite(widened(values)) & isfinite(scale);
  return converted(where(is_finite, clip(product, -most, most), product), dtype);
}

Expr scaled_matmul(const Expr& a, const std::optional<Expr>& a_scales, const Expr& b,
                   const std::optional<Expr>& b_scales, DType dtype) {
  if (!is_float(dtype)) fail("scaled_matmul: the result must be of floats, not {}", name(dtype));
  if (a.dtype() == float64 || b.dtype() == float64 || dtype == float64) {
    fail("scaled_matmul: it sums in float32, so neither an operand nor the result may be float64");
  }
  const ScopedValue uncast(autocast_type(), {});
  // bfloat16 holds every 8-bit value, and its rounding does not show in a result as narrow.
  const auto is_coarse = [](DType type) { return itemsize(type) == 1 || type == bfloat16; };
  const bool narrow = is_coarse(dtype) && is_coarse(a.dtype()) && is_coarse(b.dtype());
  const ScaledFactor left(a, a_scales, -1, narrow ? bfloat16 : float32);
  const ScaledFactor right(b, b_scales, -2, narrow ? bfloat16 : float32);
  return converted(widened(matmul(left.operand, right.operand)) * (left.later * right.later),
                   dtype);
}

}  // namespace warpfuse
