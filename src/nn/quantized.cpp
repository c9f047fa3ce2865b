// Quantisation, and scaled and grouped products.
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "math/blocks.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/products.hpp"
#include "math/promotion.hpp"
#include "nn/nibbles.hpp"
#include "support.hpp"
#include "warpfuse/precision.hpp"

namespace warpfuse {
namespace {

constexpr std::int64_t max_grouped_rows = 1 << 30;
/// Running totals over the groups take time that grows with their square.
constexpr std::int64_t max_groups = 1 << 14;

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

/// As floats of at least 32 bits, with the values' number of axes.
Expr checked_scales(std::string_view operation, const Expr& values, const Expr& scales) {
  bool fits = is_float(scales.dtype()) && (scales.ndim() == values.ndim() || scales.size() == 1);
  if (fits && scales.size() == 1) return reshape(widened(scales), Shape(values.ndim(), 1));
  // One scale is shared even by no values.
  fits = fits &&
         std::ranges::equal(
             scales.shape(), Blocks::counted(values.shape(), scales.shape()).counts,
             [](std::int64_t given, std::int64_t count) { return given == 1 || given == count; });
  if (!fits) {
    fail(
        "{}: scales of {}{} do not fit values of shape {}: they must be floats, with one along "
        "each axis, or one for each block whose length is a power of two",
        operation, name(scales.dtype()), scales.shape(), values.shape());
  }
  return widened(scales);
}

Expr unpacked(std::string_view operation, const Expr& values, PackedFormat format) {
  return format ? NibbleFormat::named(operation, *format).unpacked(operation, values) : values;
}

/// Of a right operand, which is packed down its columns.
Expr unpacked_rows(std::string_view operation, const Expr& values, PackedFormat format) {
  if (!format) return values;
  require_rank(operation, values, 2);
  return unpacked(operation, values.mT(), format).mT();
}

/// `x` over its blocks' scales, which bring it within `limit`; and those scales.
std::pair<Expr, Expr> scaled_within(const Expr& x, double limit, const std::optional<Shape>& block,
                                    bool power_of_two) {
  const Blocks blocks(x.shape(), checked_block(x.shape(), block));
  // Rounding has no slope. Passing one through would underflow wherever it is held in FP8.
  const Expr wide = stop_gradient(fixed(converted(x, float32)));
  const Expr peak = max(abs(blocks.split(wide)), blocks.within);
  Expr scales = maximum(peak / limit, finfo(float32).smallest_normal);
  if (power_of_two) scales = astype(power_of_two_from(scales), float32);
  return {wide / blocks.spread(scales), scales};
}

Factor checked_factor(std::string_view operation, const Expr& values,
                      const std::optional<Expr>& scales) {
  require_rank(operation, values, 2);
  if (!scales) return {values};
  const Expr given = converted(checked_scales(operation, values, *scales), float32);
  return {values, spread_scales(
                      given, with_matrix(batch_of(values), rows_in(given), given.shape().back()))};
}

/// What a product of quantised operands is computed in, where they have to be dequantised. bfloat16
/// holds every 8-bit value, and its rounding does not show in a result as narrow.
DType working_type(std::string_view operation, const Expr& a, const Expr& b, DType result,
                   bool is_packed) {
  if (!is_float(result)) fail("{}: the result must be of floats, not {}", operation, name(result));
  if (a.dtype() == float64 || b.dtype() == float64 || result == float64) {
    fail("{}: it sums in float32, so neither an operand nor the result may be float64", operation);
  }
  if (is_packed && itemsize(result) <= 2 && is_among(float16, {a.dtype(), b.dtype()}))
    return float16;
  const auto is_coarse = [](DType type) { return itemsize(type) == 1 || type == bfloat16; };
  return is_coarse(result) && is_coarse(a.dtype()) && is_coarse(b.dtype()) ? bfloat16 : float32;
}

/// Takes out the scales of a left factor if they are the same all along k, and so can wait for the
/// epilogue.
Expr take_row_scales(Factor& x) {
  if (!x.scales || x.scales->shape().back() != 1 || x.values.size() == 0) return 1.0;
  return spread_scales(*std::exchange(x.scales, std::nullopt),
                       with_matrix(batch_of(x.values), rows_in(x.values), 1));
}

}  // namespace

std::pair<Expr, Expr> quantize(const Expr& x, DType dtype, const std::optional<Shape>& block,
                               bool power_of_two) {
  if (!is_float(x.dtype()) || (dtype != int8 && dtype != float8_e4m3fn && dtype != float8_e5m2)) {
    fail(
        "quantize: it turns floats into an FP8 type, int8, 'int4' or 'float4_e2m1', not {} into {}",
        name(x.dtype()), name(dtype));
  }
  const auto [scaled, scales] =
      scaled_within(x, dtype == int8 ? 127 : finfo(dtype).max, block, power_of_two);
  return {astype(dtype == int8 ? round(scaled) : scaled, dtype), scales};
}

std::pair<Expr, Expr> quantize(const Expr& x, std::string_view format,
                               const std::optional<Shape>& block, bool power_of_two) {
  const NibbleFormat& nibbles = NibbleFormat::named("quantize", format);
  if (!is_float(x.dtype())) fail("quantize: it takes floats, not {}", name(x.dtype()));
  const auto [scaled, scales] = scaled_within(x, nibbles.largest, block, power_of_two);
  return {nibbles.packed("quantize", scaled), scales};
}

Expr dequantize(const Expr& values, const Expr& scales, DType dtype, PackedFormat format) {
  const Expr each = unpacked("dequantize", values, format);
  if (!is_float(dtype)) fail("dequantize: the result must be of floats, not {}", name(dtype));
  const Expr scale = spread_scales(checked_scales("dequantize", each, scales), each.shape());
  const Expr product = widened(each) * scale;
  // A value near the end of the range may have been rounded up past it.
  const double most = std::min(finfo(dtype).max, finfo(product.dtype()).max);
  const Expr is_finite = isfinite(widened(each)) & isfinite(scale);
  return fixed(converted(where(is_finite, clip(product, -most, most), product), dtype));
}

Expr scaled_matmul(const Expr& a, const std::optional<Expr>& a_scales, const Expr& b,
                   const std::optional<Expr>& b_scales, DType dtype, PackedFormat a_format,
                   PackedFormat b_format) {
  constexpr std::string_view operation = "scaled_matmul";
  const bool is_packed = a_format || b_format;
  const DType working = working_type(operation, a, b, dtype, is_packed);
  Factor left = checked_factor(operation, unpacked(operation, a, a_format), a_scales);
  Factor right = checked_factor(operation, unpacked_rows(operation, b, b_format), b_scales).mT();
  const bool lacks_format = !is_packed && is_among(uint8, {a.dtype(), b.dtype()});
  check_product(fmt::format("{} of {} by {}{}", operation, a.shape(), b.shape(),
                            lacks_format ? ", with no format of packed values" : ""),
                left.values, right.values.mT());
  const Expr of_rows = take_row_scales(left), of_columns = take_row_scales(right);
  const Expr later = of_rows * (of_columns.ndim() > 0 ? of_columns.mT() : of_columns);
  if (is_packed) left = {left.dequantized(working)}, right = {right.dequantized(working)};
  const Expr sums = Product{{}, working, left, right.mT()}.result();
  return converted(is_packed && later.ndim() == 0 ? sums : widened(sums) * later, dtype);
}

Expr grouped_matmul(const Expr& x, const Expr& given_weights, const Expr& ends,
                    const std::optional<Expr>& x_scales, const std::optional<Expr>& weight_scales,
                    std::optional<DType> dtype, PackedFormat weight_format) {
  constexpr std::string_view operation = "grouped_matmul";
  const Expr weights = unpacked_rows(operation, given_weights, weight_format);
  require_integers(operation, "the ends", ends);
  if (x.ndim() != 2 || weights.ndim() != 3 || x.shape()[1] != weights.shape()[1] ||
      ends.shape() != Shape{weights.shape()[0]}) {
    fail("{}: x {}, the weights {} and the ends {} must be [m, k], [groups, k, n] and [groups]",
         operation, x.shape(), weights.shape(), ends.shape());
  }
  if (x.shape()[0] >= max_grouped_rows || ends.size() > max_groups) {
    fail("{}: it takes fewer than {} rows and up to {} groups, not {} and {}", operation,
         max_grouped_rows, max_groups, x.shape()[0], ends.size());
  }
  Product product{{.control = kind::Matmul::Control::groups_rows},
                  {},
                  checked_factor(operation, x, x_scales),
                  checked_factor(operation, weights, weight_scales),
                  checked_ends(ends, x.shape()[0], OutOfRange::group_end)};
  Expr &a = product.a.values, &b = product.b.values;
  if (x_scales || weight_scales || itemsize(a.dtype()) == 1 ||
      itemsize(given_weights.dtype()) == 1) {
    dtype = dtype.value_or(bfloat16);
    product.dtype = working_type(operation, a, given_weights, *dtype, weight_format.has_value());
    if (weight_format) product = product.dequantized();
  } else {
    a = autocast(a), b = autocast(b);
    product.dtype = result_type(a.dtype(), b.dtype());
    if (dtype && is_float(*dtype)) product.dtype = result_type(product.dtype, *dtype);
    if (!is_float(a.dtype()) || !is_float(b.dtype()) || !is_float(dtype.value_or(product.dtype))) {
      fail("{}: it takes and gives floats, not {} by {} into {}", operation, name(a.dtype()),
           name(b.dtype()), name(dtype.value_or(product.dtype)));
    }
  }
  return converted(product.result(), dtype.value_or(product.dtype));
}

}  // namespace warpfuse
