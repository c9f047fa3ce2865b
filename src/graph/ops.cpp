#include "graph/ops.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "graph/scalar_math.hpp"

namespace warpfuse {
namespace {

using scalar::divmod;
using scalar::wraps;

// ---- Interval rules. Their operands fit in 32 bits, so nothing here overflows.

using Bounds = std::optional<Interval>;
using Operands = std::span<const Interval>;

/// For a function that is monotonic in each operand.
template <auto function>
Bounds corners(Operands x) {
  const auto [low, high] =
      std::minmax<std::int64_t>({function(x[0].low, x[1].low), function(x[0].low, x[1].high),
                                 function(x[0].high, x[1].low), function(x[0].high, x[1].high)});
  return Interval{low, high};
}

Bounds negative_bounds(Operands x) { return Interval{-x[0].high, -x[0].low}; }

std::int64_t quotient(std::int64_t a, std::int64_t b) { return divmod(a, b).quotient; }

Bounds quotient_bounds(Operands x) {
  if (x[1].low > 0 || x[1].high < 0) return corners<quotient>(x);
  const std::int64_t reach = std::max(-x[0].low, x[0].high);
  return Interval{-reach, reach};
}

Bounds remainder_bounds(Operands x) {
  Interval bounds{std::min<std::int64_t>(x[1].low + 1, 0),
                  std::max<std::int64_t>(x[1].high - 1, 0)};
  if (x[0].low >= 0 && x[1].low >= 0) bounds.high = std::min(bounds.high, x[0].high);
  return bounds;
}

// ---- Rows

template <class Function>
constexpr int arity_of = std::invocable<Function, std::int64_t>                 ? 1
                         : std::invocable<Function, std::int64_t, std::int64_t> ? 2
                                                                                : 3;

template <class Function, class T>
void cpu_loop(const T* const* x, T* result, int count) {
  for (int i = 0; i < count; ++i) {
    if constexpr (arity_of<Function> == 1) {
      result[i] = static_cast<T>(Function{}(x[0][i]));
    } else if constexpr (arity_of<Function> == 2) {
      result[i] = static_cast<T>(Function{}(x[0][i], x[1][i]));
    } else {
      result[i] = static_cast<T>(Function{}(x[0][i], x[1][i], x[2][i]));
    }
  }
}

/// One spelling serves floats and integers, unless the row says otherwise.
struct Extras {
  std::string_view fast = {};
  int fast_cost = 6;
  std::string_view integer = {};
  decltype(OpInfo::interval) interval = nullptr;
};

template <TypeRule rule, class Function>
constexpr OpInfo row(Op op, std::string_view name, int cost, Function /*cpu*/,
                     std::string_view cuda, Extras extras = {}) {
  OpInfo info{.op = op, .name = name, .arity = arity_of<Function>, .rule = rule, .cost = cost};
  if constexpr (takes_floats(rule)) {
    std::get<CpuLoop<float>>(info.cpu) = cpu_loop<Function, float>;
    std::get<CpuLoop<double>>(info.cpu) = cpu_loop<Function, double>;
    info.cuda_float = cuda;
    info.cuda_fast = extras.fast;
    info.fast_cost = std::min(extras.fast_cost, cost);
  }
  if constexpr (takes_integers(rule)) {
    std::get<CpuLoop<std::int64_t>>(info.cpu) = cpu_loop<Function, std::int64_t>;
    info.cuda_integer = extras.integer.empty() ? cuda : extras.integer;
    info.interval = extras.interval;
  }
  return info;
}

// ROW(name, type rule, cost, CPU function, CUDA spelling, extras...)
#define ROW(op, rule, cost, cpu, cuda, ...) \
  row<TypeRule::rule>(Op::op, #op, cost, cpu, cuda, {__VA_ARGS__})
#define UNARY(result) [](auto a) { return result; }
#define BINARY(result) [](auto a, auto b) { return result; }
#define TERNARY(result) [](auto a, auto b, auto c) { return result; }
// Functions that C++ and CUDA both have under the operation's own name.
#define STANDARD_UNARY(op, rule, cost) ROW(op, rule, cost, UNARY(std::op(a)), #op "({0})")
#define STANDARD_BINARY(op, cost) ROW(op, floating, cost, BINARY(std::op(a, b)), #op "({0}, {1})")

constexpr std::array<OpInfo, op_count> table = {
    ROW(copy, any, 0, UNARY(a), "{0}"),
    ROW(cast, any, 1, UNARY(a), "{0}"),
    ROW(convert, any, 0, UNARY(a), "{0}"),
    ROW(alias, any, 0, UNARY(a), "{0}"),
    ROW(stop_gradient, any, 0, UNARY(a), "{0}"),
    ROW(where, any, 1, TERNARY(a != 0 ? b : c), "{0} ? {1} : {2}"),
    ROW(add, any, 1, BINARY(wraps(a) + wraps(b)), "{0} + {1}", .integer = "add({0}, {1})",
        .interval = corners<std::plus{}>),
    ROW(subtract, numeric, 1, BINARY(wraps(a) - wraps(b)), "{0} - {1}",
        .integer = "subtract({0}, {1})", .interval = corners<std::minus{}>),
    ROW(multiply, any, 1, BINARY(wraps(a) * wraps(b)), "{0} * {1}", .integer = "multiply({0}, {1})",
        .interval = corners<std::multiplies{}>),
    ROW(divide, floating, 8, BINARY(a / b), "{0} / {1}", .fast = "fast_divide({0}, {1})"),
    ROW(floor_divide, numeric, 30, BINARY(divmod(a, b).quotient), "floor_divide({0}, {1})",
        .interval = quotient_bounds),
    ROW(remainder, numeric, 30, BINARY(divmod(a, b).remainder), "floor_remainder({0}, {1})",
        .interval = remainder_bounds),
    ROW(pow, numeric, 60, BINARY(scalar::power(a, b)), "pow({0}, {1})",
        .integer = "integer_power({0}, {1})"),
    ROW(maximum, any, 1, BINARY(scalar::maximum(a, b)), "maximum({0}, {1})",
        .interval = corners<scalar::maximum<std::int64_t>>),
    ROW(minimum, any, 1, BINARY(scalar::minimum(a, b)), "minimum({0}, {1})",
        .interval = corners<scalar::minimum<std::int64_t>>),
    ROW(negative, numeric, 1, UNARY(-wraps(a)), "-{0}", .integer = "negative({0})",
        .interval = negative_bounds),
    ROW(equal, comparison, 1, BINARY(a == b), "{0} == {1}"),
    ROW(not_equal, comparison, 1, BINARY(a != b), "{0} != {1}"),
    ROW(less, comparison, 1, BINARY(a < b), "{0} < {1}"),
    ROW(less_equal, comparison, 1, BINARY(a <= b), "{0} <= {1}"),
    ROW(bitwise_and, integral, 1, BINARY(a& b), "{0} & {1}"),
    ROW(bitwise_or, integral, 1, BINARY(a | b), "{0} | {1}"),
    ROW(bitwise_xor, integral, 1, BINARY(a ^ b), "{0} ^ {1}"),
    ROW(bitwise_invert, integer, 1, UNARY(~a), "invert({0})"),
    ROW(bitwise_left_shift, integer, 2, BINARY(scalar::shift_left(a, b)), "shift_left({0}, {1})"),
    ROW(bitwise_right_shift, integer, 2, BINARY(scalar::shift_right(a, b)),
        "shift_right({0}, {1})"),
    ROW(abs, any, 1, UNARY(std::signbit(a) ? -wraps(a) : wraps(a)), "fabs({0})",
        .integer = "absolute({0})"),
    ROW(sign, numeric, 4, UNARY(scalar::sign(a)), "sign({0})"),
    STANDARD_UNARY(floor, floating, 1),
    STANDARD_UNARY(ceil, floating, 1),
    ROW(round, floating, 1, UNARY(std::rint(a)), "rint({0})"),
    STANDARD_UNARY(trunc, floating, 1),
    STANDARD_UNARY(isnan, float_test, 1),
    STANDARD_UNARY(isinf, float_test, 1),
    STANDARD_UNARY(isfinite, float_test, 1),
    STANDARD_UNARY(signbit, float_test, 1),
    STANDARD_BINARY(copysign, 1),
    STANDARD_BINARY(nextafter, 15),
    STANDARD_UNARY(sqrt, floating, 8),
    ROW(rsqrt, floating, 4, UNARY(1 / std::sqrt(a)), "reciprocal_sqrt({0})"),
    ROW(hypot, floating, 25, BINARY(std::hypot(a, b)), "hypotenuse({0}, {1})"),
    ROW(exp, floating, 8, UNARY(std::exp(a)), "exp({0})", .fast = "fast_exp({0})"),
    ROW(expm1, floating, 25, UNARY(std::expm1(a)), "expm1({0})", .fast = "fast_expm1({0})",
        .fast_cost = 10),
    ROW(log, floating, 25, UNARY(std::log(a)), "log({0})", .fast = "fast_log({0})",
        .fast_cost = 11),
    ROW(log1p, floating, 25, UNARY(std::log1p(a)), "log1p({0})", .fast = "fast_log1p({0})",
        .fast_cost = 11),
    STANDARD_UNARY(log2, floating, 25),
    STANDARD_UNARY(log10, floating, 25),
    ROW(logaddexp, floating, 40, BINARY(scalar::logaddexp(a, b)), "logaddexp({0}, {1})"),
    STANDARD_UNARY(sin, floating, 30),
    STANDARD_UNARY(cos, floating, 30),
    STANDARD_UNARY(tan, floating, 30),
    STANDARD_UNARY(asin, floating, 25),
    STANDARD_UNARY(acos, floating, 25),
    STANDARD_UNARY(atan, floating, 25),
    STANDARD_BINARY(atan2, 40),
    STANDARD_UNARY(sinh, floating, 25),
    STANDARD_UNARY(cosh, floating, 15),
    ROW(tanh, floating, 15, UNARY(std::tanh(a)), "tanh({0})", .fast = "fast_tanh({0})"),
    STANDARD_UNARY(asinh, floating, 40),
    STANDARD_UNARY(acosh, floating, 40),
    STANDARD_UNARY(atanh, floating, 40),
    ROW(erf, floating, 25, UNARY(std::erf(a)), "erf({0})", .fast = "fast_erf({0})",
        .fast_cost = 16),
    ROW(multiply_add, floating, 1, TERNARY(std::fma(a, b, c)), "fma({0}, {1}, {2})",
        .fast = "fmaf({0}, {1}, {2})"),
    ROW(divide_by_shared, floating, 8, BINARY(a / b), "{0} / {1}",
        .fast = "fast_divide_by_shared({0}, {1})"),
    ROW(if_needed, any, 0, UNARY(a), "{0}"),
    ROW(logistic, floating, 20, BINARY(a / (1 + std::exp(b))), "{0} / (1 + exp({1}))",
        .fast = "fast_logistic({0}, {1})"),
    ROW(from_e2m1, floating, 4, UNARY(scalar::from_e2m1(static_cast<int>(a))), "from_e2m1({0})"),
    ROW(random_bits, integer, 50, TERNARY(scalar::random_bits(a, b, c)),
        "random_bits({0}, {1}, {2})"),
    ROW(dropout_bits, integer, 35, TERNARY(scalar::random_bits(a, b, c, scalar::dropout_rounds)),
        "random_bits({0}, {1}, {2}, dropout_rounds)"),
};

static_assert(std::ranges::all_of(table,
                                  [](const OpInfo& row) {
                                    return &table[static_cast<std::size_t>(row.op)] == &row;
                                  }),
              "the rows are in the order of Op");

}  // namespace

const OpInfo& info(Op op) { return table[static_cast<std::size_t>(op)]; }

}  // namespace warpfuse
