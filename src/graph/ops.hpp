// The one table of scalar operations. Tracing, the reference evaluator and the kernel printer all
// read it. docs/extending.md lists what else a new operation needs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <tuple>

#include "warpfuse/types.hpp"

namespace warpfuse {

// Operands share one type, but for `where`'s condition.
enum class Op : std::uint8_t {
  copy,     // the identity; the planner uses it to give a value a second home
  cast,     // to the node's type, rounded to it
  convert,  // to the node's compute type, unrounded: promotion
  alias,    // its first operand; the gradient is told apart, and goes to the last
  stop_gradient,
  where,
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  remainder,
  pow,
  maximum,
  minimum,
  negative,
  equal,
  not_equal,
  less,
  less_equal,
  bitwise_and,  // the bitwise operations are the logical ones on bool
  bitwise_or,
  bitwise_xor,
  bitwise_invert,
  bitwise_left_shift,
  bitwise_right_shift,
  abs,
  sign,
  floor,
  ceil,
  round,
  trunc,
  isnan,
  isinf,
  isfinite,
  signbit,
  copysign,
  nextafter,
  sqrt,
  rsqrt,
  hypot,
  exp,
  expm1,
  log,
  log1p,
  log2,
  log10,
  logaddexp,
  sin,
  cos,
  tan,
  asin,
  acos,
  atan,
  atan2,
  sinh,
  cosh,
  tanh,
  asinh,
  acosh,
  atanh,
  erf,
  multiply_add,      // a * b + c, rounded once
  divide_by_shared,  // a / b, where many elements have one b; only the planner makes this
  if_needed,         // a. Where b is zero nothing uses it, so a kernel that stores it may not
  logistic,          // a / (1 + exp(b))
  from_e2m1,         // the 4-bit float whose code is a, a whole number from 0 to 15
  random_bits,       // (seed, counter, position), all int64: that 32-bit word of Philox's stream
  dropout_bits,      // the same after only seven rounds, for attention's weights
};
constexpr int op_count = static_cast<int>(Op::dropout_bits) + 1;

/// Which operands an operation takes, once they are promoted to one type, and what it gives.
enum class TypeRule : std::uint8_t {
  any,
  numeric,     // not bool
  integral,    // bool or integers
  integer,     // integers alone
  floating,    // bool and integers become float32
  comparison,  // any type, and the result is bool
  float_test,  // as `floating`, but the result is bool
};
constexpr bool gives_bool(TypeRule rule) { return rule >= TypeRule::comparison; }
constexpr bool takes_floats(TypeRule rule) {
  return rule != TypeRule::integral && rule != TypeRule::integer;
}
constexpr bool takes_integers(TypeRule rule) {
  return rule != TypeRule::floating && rule != TypeRule::float_test;
}

/// Applies an operation to `count` elements of each operand. A bool is 0 or 1.
template <class T>
using CpuLoop = void (*)(const T* const* operands, T* result, int count);

/// Bool and all integers are computed in int64, and then wrap to their own type.
using CpuLoops = std::tuple<CpuLoop<float>, CpuLoop<double>, CpuLoop<std::int64_t>>;

/// The values that an integer can take, both ends included.
struct Interval {
  std::int64_t low = 0;
  std::int64_t high = 0;
};

struct OpInfo {
  Op op{};
  std::string_view name;
  int arity = 1;
  TypeRule rule{};
  /// Roughly the GPU instructions it takes in float32; decides what is cheap to recompute.
  int cost = 1;
  int fast_cost = 1;  // of `cuda_fast`
  CpuLoops cpu;
  /// CUDA spellings, as format strings over the operands' names ("{0} + {1}"). They call only
  /// CUDA's built-in math and kernels/device/math.cuh. The printer converts the result to its type.
  std::string_view cuda_float;
  std::string_view cuda_fast;  // float32 only; empty if there is no faster one
  std::string_view cuda_integer;
  /// Bounds the exact result of integer operands that fit in 32 bits. Null or nullopt if unknown.
  std::optional<Interval> (*interval)(std::span<const Interval> operands) = nullptr;
};

const OpInfo& info(Op op);

}  // namespace warpfuse
