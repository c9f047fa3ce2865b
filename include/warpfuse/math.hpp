// Array math, with the names and meaning of the Python array API standard. Every function checks
// its arguments at once, and throws Error.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "warpfuse/expr.hpp"

namespace warpfuse {

/// One axis, several, or (by default) all. Negative axes count from the end.
class Axes {
 public:
  Axes() = default;
  Axes(std::nullopt_t /*all*/) {}
  Axes(int axis) : list_(std::vector{axis}) {}
  Axes(std::initializer_list<int> list) : list_(list) {}
  Axes(std::vector<int> list) : list_(std::move(list)) {}

  /// Empty for all axes.
  const std::optional<std::vector<int>>& list() const { return list_; }

 private:
  std::optional<std::vector<int>> list_;
};

// Elementwise functions. Operands broadcast and promote.

Expr abs(const Expr& x);
Expr acos(const Expr& x);
Expr acosh(const Expr& x);
Expr asin(const Expr& x);
Expr asinh(const Expr& x);
Expr atan(const Expr& x);
Expr atanh(const Expr& x);
Expr bitwise_invert(const Expr& x);
Expr ceil(const Expr& x);
Expr conj(const Expr& x);
Expr cos(const Expr& x);
Expr cosh(const Expr& x);
Expr erf(const Expr& x);
Expr exp(const Expr& x);
Expr expm1(const Expr& x);
Expr floor(const Expr& x);
Expr imag(const Expr& x);
Expr isfinite(const Expr& x);
Expr isinf(const Expr& x);
Expr isnan(const Expr& x);
Expr log(const Expr& x);
Expr log10(const Expr& x);
Expr log1p(const Expr& x);
Expr log2(const Expr& x);
Expr logical_not(const Expr& x);
Expr negative(const Expr& x);
Expr positive(const Expr& x);
Expr real(const Expr& x);
Expr reciprocal(const Expr& x);
Expr round(const Expr& x);
Expr rsqrt(const Expr& x);
Expr sign(const Expr& x);
Expr signbit(const Expr& x);
Expr sin(const Expr& x);
Expr sinh(const Expr& x);
Expr sqrt(const Expr& x);
Expr square(const Expr& x);
Expr stop_gradient(const Expr& x);
Expr tan(const Expr& x);
Expr tanh(const Expr& x);
Expr trunc(const Expr& x);

Expr add(const Expr& a, const Expr& b);
Expr atan2(const Expr& a, const Expr& b);
Expr bitwise_and(const Expr& a, const Expr& b);
Expr bitwise_left_shift(const Expr& a, const Expr& b);
Expr bitwise_or(const Expr& a, const Expr& b);
Expr bitwise_right_shift(const Expr& a, const Expr& b);
Expr bitwise_xor(const Expr& a, const Expr& b);
Expr copysign(const Expr& a, const Expr& b);
Expr divide(const Expr& a, const Expr& b);
Expr equal(const Expr& a, const Expr& b);
Expr floor_divide(const Expr& a, const Expr& b);
Expr greater(const Expr& a, const Expr& b);
Expr greater_equal(const Expr& a, const Expr& b);
Expr hypot(const Expr& a, const Expr& b);
Expr less(const Expr& a, const Expr& b);
Expr less_equal(const Expr& a, const Expr& b);
Expr logaddexp(const Expr& a, const Expr& b);
Expr logical_and(const Expr& a, const Expr& b);
Expr logical_or(const Expr& a, const Expr& b);
Expr logical_xor(const Expr& a, const Expr& b);
Expr maximum(const Expr& a, const Expr& b);
Expr minimum(const Expr& a, const Expr& b);
Expr multiply(const Expr& a, const Expr& b);
Expr nextafter(const Expr& a, const Expr& b);
Expr not_equal(const Expr& a, const Expr& b);
Expr pow(const Expr& a, const Expr& b);
Expr remainder(const Expr& a, const Expr& b);
Expr subtract(const Expr& a, const Expr& b);

Expr where(const Expr& condition, const Expr& a, const Expr& b);
Expr clip(const Expr& x, const std::optional<Expr>& min = std::nullopt,
          const std::optional<Expr>& max = std::nullopt);

/// The one- and two-operand functions above, for bindings and tests.
struct UnaryFunction {
  const char* name;
  Expr (*call)(const Expr&);
};
struct BinaryFunction {
  const char* name;
  Expr (*call)(const Expr&, const Expr&);
};
std::span<const UnaryFunction> unary_functions();
std::span<const BinaryFunction> binary_functions();

// Types.

/// Floats become integers by truncation: NaN gives 0, and values out of range saturate.
Expr astype(const Expr& x, DType dtype);
/// The type that the values promote to, weak scalars giving way.
DType result_type(const std::vector<Expr>& values);

// Creation. With no type given, floats are float32, but keep all their digits for a float64 that
// they meet.

/// The most elements in an array made from a list. Pass larger ones as arguments.
constexpr int max_list_elements = 1024;

/// The same value, as an array.
Expr asarray(const Expr& x, std::optional<DType> dtype = std::nullopt);
/// An array of the given scalars, with one axis.
Expr asarray(const std::vector<Expr>& elements, std::optional<DType> dtype = std::nullopt);
Expr asarray(std::initializer_list<Expr> elements, std::optional<DType> dtype = std::nullopt);

Expr full(const Shape& shape, const Expr& fill_value, std::optional<DType> dtype = std::nullopt);
Expr zeros(const Shape& shape, std::optional<DType> dtype = std::nullopt);
Expr ones(const Shape& shape, std::optional<DType> dtype = std::nullopt);
Expr empty(const Shape& shape, std::optional<DType> dtype = std::nullopt);
Expr full_like(const Expr& x, const Expr& fill_value, std::optional<DType> dtype = std::nullopt);
Expr zeros_like(const Expr& x, std::optional<DType> dtype = std::nullopt);
Expr ones_like(const Expr& x, std::optional<DType> dtype = std::nullopt);
Expr empty_like(const Expr& x, std::optional<DType> dtype = std::nullopt);

/// The bounds decide a shape, so they are numbers, not traced values.
Expr arange(const Expr& start, const std::optional<Expr>& stop = std::nullopt, const Expr& step = 1,
            std::optional<DType> dtype = std::nullopt);
Expr linspace(const Expr& start, const Expr& stop, std::int64_t num,
              std::optional<DType> dtype = std::nullopt, bool endpoint = true);
Expr eye(std::int64_t n_rows, std::optional<std::int64_t> n_cols = std::nullopt, std::int64_t k = 0,
         std::optional<DType> dtype = std::nullopt);
Expr tril(const Expr& x, std::int64_t k = 0);
Expr triu(const Expr& x, std::int64_t k = 0);
std::vector<Expr> meshgrid(const std::vector<Expr>& arrays, std::string_view indexing = "xy");

// Manipulation.

Shape broadcast_shapes(const std::vector<Shape>& shapes);
Expr broadcast_to(const Expr& x, const Shape& shape);
std::vector<Expr> broadcast_arrays(const std::vector<Expr>& arrays);
/// One length may be -1.
Expr reshape(const Expr& x, Shape shape);
Expr expand_dims(const Expr& x, const Axes& axis = 0);
Expr squeeze(const Expr& x, const Axes& axis = {});
Expr permute_dims(const Expr& x, const std::vector<int>& axes);
Expr moveaxis(const Expr& x, const Axes& source, const Axes& destination);
Expr matrix_transpose(const Expr& x);
Expr flip(const Expr& x, const Axes& axis = {});
/// With no axis, joins the flattened arrays.
Expr concat(const std::vector<Expr>& arrays, std::optional<int> axis = 0);
Expr stack(const std::vector<Expr>& arrays, int axis = 0);
std::vector<Expr> unstack(const Expr& x, int axis = 0);
/// With no axis, rolls the flattened array. One shift serves any number of axes.
Expr roll(const Expr& x, const std::vector<std::int64_t>& shift, const Axes& axis = {});
Expr roll(const Expr& x, std::int64_t shift, const Axes& axis = {});
Expr repeat(const Expr& x, std::int64_t repeats, std::optional<int> axis = std::nullopt);
Expr tile(const Expr& x, const std::vector<std::int64_t>& repetitions);

/// How many elements go before and after: a pair for each axis, or one pair for all.
using PadWidth = std::vector<std::pair<std::int64_t, std::int64_t>>;
/// As in NumPy. `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
Expr pad(const Expr& x, const PadWidth& pad_width, std::string_view mode = "constant",
         const Expr& constant_values = 0);

// Indexing and searching.

/// With no axis, takes from the flattened array.
Expr take(const Expr& x, const Expr& indices, std::optional<int> axis = std::nullopt,
          IndexMode mode = IndexMode::raise);
Expr take_along_axis(const Expr& x, const Expr& indices, int axis = -1,
                     IndexMode mode = IndexMode::raise);
Expr searchsorted(const Expr& sorted, const Expr& values, std::string_view side = "left",
                  const std::optional<Expr>& sorter = std::nullopt);

// Reductions.

/// Bool and integers are summed and multiplied as int64, unless `dtype` says otherwise.
Expr sum(const Expr& x, const Axes& axis = {}, bool keepdims = false,
         std::optional<DType> dtype = std::nullopt);
Expr prod(const Expr& x, const Axes& axis = {}, bool keepdims = false,
          std::optional<DType> dtype = std::nullopt);
Expr max(const Expr& x, const Axes& axis = {}, bool keepdims = false);
Expr min(const Expr& x, const Axes& axis = {}, bool keepdims = false);
Expr argmax(const Expr& x, const Axes& axis = {}, bool keepdims = false);
Expr argmin(const Expr& x, const Axes& axis = {}, bool keepdims = false);
Expr all(const Expr& x, const Axes& axis = {}, bool keepdims = false);
Expr any(const Expr& x, const Axes& axis = {}, bool keepdims = false);
Expr count_nonzero(const Expr& x, const Axes& axis = {}, bool keepdims = false);
Expr mean(const Expr& x, const Axes& axis = {}, bool keepdims = false);
Expr var(const Expr& x, const Axes& axis = {}, bool keepdims = false, const Expr& correction = 0);
Expr std(const Expr& x, const Axes& axis = {}, bool keepdims = false, const Expr& correction = 0);
Expr diff(const Expr& x, int axis = -1, int n = 1,
          const std::optional<Expr>& prepend = std::nullopt,
          const std::optional<Expr>& append = std::nullopt);

// Running sums, sorting and packing.

/// `axis` may be left out if there is only one. The types are those of `sum` and `prod`.
Expr cumulative_sum(const Expr& x, std::optional<int> axis = std::nullopt,
                    std::optional<DType> dtype = std::nullopt, bool include_initial = false);
Expr cumulative_prod(const Expr& x, std::optional<int> axis = std::nullopt,
                     std::optional<DType> dtype = std::nullopt, bool include_initial = false);
/// Stable. NaN is larger than any number, and -0.0 equals 0.0.
Expr sort(const Expr& x, int axis = -1, bool descending = false);
Expr argsort(const Expr& x, int axis = -1, bool descending = false);
/// The `k` largest values, from the largest down, and their indices. Ties go to the first.
std::pair<Expr, Expr> top_k(const Expr& x, std::int64_t k, int axis = -1);
/// The items of `x` where `condition` holds, followed by zeros; and how many those are. The shape
/// of `x` begins with the condition's, and `axis` is one of the condition's axes.
std::pair<Expr, Expr> compress(const Expr& condition, const Expr& x, int axis = -1);

// Linear algebra.

Expr matmul(const Expr& a, const Expr& b);
/// For float32 and float64: "native", "tf32", or how many bits of mantissa to keep. With none, the
/// fastest way that is as accurate as native.
using Precision = std::variant<std::monostate, std::string_view, int>;
Expr matmul(const Expr& a, const Expr& b, const Precision& precision);
/// Contracts the last `axes` axes of `a` with the first of `b`.
Expr tensordot(const Expr& a, const Expr& b, int axes = 2);
Expr tensordot(const Expr& a, const Expr& b, const std::vector<int>& a_axes,
               const std::vector<int>& b_axes);
Expr vecdot(const Expr& a, const Expr& b, int axis = -1);
/// As in NumPy. Operands are contracted in pairs, from left to right.
Expr einsum(std::string_view subscripts, const std::vector<Expr>& operands);

}  // namespace warpfuse
