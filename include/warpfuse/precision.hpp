// Arrays of 8- and 4-bit values with scales, and scaled and grouped products.
#pragma once

#include <optional>
#include <string_view>
#include <utility>

#include "warpfuse/math.hpp"

namespace warpfuse {

/// In a block's shape, the whole of an axis.
inline constexpr std::int64_t whole_axis = -1;

/// Values of `dtype` (an FP8 type or int8), and a float32 scale for each block, so that `x` is
/// about values × scales. `block` gives the last axes' lengths, each a power of two or
/// `whole_axis`; earlier axes have 1. With none, all of `x` is one block.
std::pair<Expr, Expr> quantize(const Expr& x, DType dtype,
                               const std::optional<Shape>& block = std::nullopt,
                               bool power_of_two = false);
/// The same in the format "int4" or "float4_e2m1". Two values share a uint8 along the last axis,
/// the first in its low half.
std::pair<Expr, Expr> quantize(const Expr& x, std::string_view format,
                               const std::optional<Shape>& block = std::nullopt,
                               bool power_of_two = false);

/// One of those formats, for packed values; or none, for values that are what their type says.
using PackedFormat = std::optional<std::string_view>;

/// values × scales. Each axis has one scale, or one for every so many values: a power of two.
Expr dequantize(const Expr& values, const Expr& scales, DType dtype = float32,
                PackedFormat format = {});

/// The product of two dequantised matrices, summed in float32. An operand with no scales, such as
/// 16-bit activations, counts as it is. One with a format is packed along k.
Expr scaled_matmul(const Expr& a, const std::optional<Expr>& a_scales, const Expr& b,
                   const std::optional<Expr>& b_scales, DType dtype = bfloat16,
                   PackedFormat a_format = {}, PackedFormat b_format = {});

/// Rows `ends[g - 1]` to `ends[g]` of `x`, [m, k], times `weights[g]`, [k, n]. Rows after the last
/// group give zeros. With scales or an 8-bit operand it is a scaled product, and bfloat16 unless
/// told. Weights with a format are packed along k.
Expr grouped_matmul(const Expr& x, const Expr& weights, const Expr& ends,
                    const std::optional<Expr>& x_scales = std::nullopt,
                    const std::optional<Expr>& weight_scales = std::nullopt,
                    std::optional<DType> dtype = std::nullopt, PackedFormat weight_format = {});

}  // namespace warpfuse
