// How values change type: promotion, casts and weak scalars.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "graph/plain.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {

/// The value of a Constant.
std::optional<Number> known_value(const Expr& x);
/// The same, as a double, with all of a plain value's digits.
std::optional<double> known_double(const Expr& x);

/// `result_type`, without a vector.
DType common_type(std::span<const Expr> values);
/// What float functions give for this type.
constexpr DType float_type(DType dtype) { return is_float(dtype) ? dtype : float32; }

/// False only for a weak integer that the integer type `dtype` cannot hold.
bool fits(const Expr& x, DType dtype);
/// Throws unless it `fits`.
void require_fit(std::string_view operation, const Expr& x, DType dtype);

/// `x` in another type. Unlike `astype`, this rounds no narrow float, and fixes no plain value.
Expr converted(const Expr& x, DType dtype);
/// An array to which `value` is about to be assigned. If it is plain, it meets a float64 there, and
/// it gives way to no narrow type.
Expr assignment_target(const Expr& array, const Expr& value);
/// `value` cast to the type of `array`. It is still plain if both are.
Expr cast_like(const Expr& array, const Expr& value);
/// The same, at every position of `shape`.
Expr filled_like(const Expr& array, const Shape& shape, const Expr& value);

/// What PyTorch's autocast asks of the trace that this thread is recording.
std::optional<DType>& autocast_type();

/// An operand of a product, in that type if it is a float32 or narrower.
Expr autocast(const Expr& x);

/// `x` as float32 or float64. Compositions work on this and convert their result back, so that no
/// sum is narrow wherever the planner has to store it.
inline Expr widened(const Expr& x) { return converted(x, compute_type(float_type(x.dtype()))); }

/// Whether a float32 lacks digits for its values.
inline bool is_long_integer(DType dtype) { return dtype == int32 || dtype == int64; }
/// `x - origin` for such integers, which is rounded to a float only afterwards and cannot wrap.
Expr distance_from(const Expr& origin, const Expr& x);
/// `widened(x)`, but that long integers count from the first along `axes`. That keeps the digits in
/// which they differ, for a function that no shift changes.
Expr widened_but_for_a_shift(const Expr& x, const std::vector<int>& axes);

}  // namespace warpfuse
