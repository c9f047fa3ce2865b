// Elementwise functions: promotion and broadcasting around one row of the operation table.
#include <algorithm>
#include <array>

#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The type that the operands are brought to.
DType operand_type(const OpInfo& op, std::span<const Expr> operands, bool weak) {
  DType dtype = common_type(operands);
  if (!takes_integers(op.rule)) dtype = float_type(dtype);
  const bool takes_bool = op.rule != TypeRule::numeric && op.rule != TypeRule::integer;
  if (is_float(dtype) ? !takes_floats(op.rule) : dtype == bool_ && !takes_bool) {
    fail("{}: the operands cannot be {}", op.name, name(dtype));
  }
  for (const Expr& operand : operands) {
    if (op.rule == TypeRule::comparison && !fits(operand, dtype)) return int64;
    require_fit(op.name, operand, dtype);
  }
  return weak && is_float(dtype) ? float64 : dtype;
}

/// The operation on constants, computed in T.
template <class T>
Number fold(const OpInfo& op, const Nodes& operands) {
  std::array<T, 3> values{};
  for (auto value = values.begin(); const NodePtr& operand : operands) {
    std::visit([&](auto number) { *value++ = static_cast<T>(number); },
               operand->as<kind::Constant>()->value);
  }
  const std::array<const T*, 3> pointers = {values.data(), &values[1], &values[2]};
  T result{};
  std::get<CpuLoop<T>>(op.cpu)(pointers.data(), &result, 1);
  return result;
}

Expr elementwise(Op code, std::initializer_list<Expr> operands) {
  const OpInfo& op = info(code);
  // The condition of `where` takes no part in promotion.
  const auto promoted = std::span(operands).subspan(code == Op::where ? 1 : 0);
  const bool weak = std::ranges::all_of(operands, &Expr::is_weak);
  const DType dtype = operand_type(op, promoted, weak);
  const DType result = gives_bool(op.rule) ? bool_ : dtype;

  Shape shape;
  for (const Expr& operand : operands) shape = common_shape(op.name, shape, operand.shape());
  Nodes nodes;
  nodes.reserve(operands.size());
  for (const Expr& operand : operands) {
    const DType to = &operand < promoted.data() ? bool_ : dtype;
    // A narrow float is rounded to be compared, even with a wider one.
    const bool rounds =
        gives_bool(op.rule) && is_narrow_float(operand.dtype()) && operand.dtype() != to;
    const NodePtr node = (rounds ? astype : converted)(operand, to).raw_node();
    nodes.push_back(broadcast(dtype == float64 ? in_float64(node) : node, shape));
  }

  if (weak && std::ranges::all_of(nodes, &Node::is<kind::Constant>)) {
    const Number value = is_float(dtype) ? fold<double>(op, nodes) : fold<std::int64_t>(op, nodes);
    return Expr::weak(constant(value, result));
  }
  NodePtr node = make_node(kind::Map{code}, result, std::move(shape), std::move(nodes));
  return weak ? Expr::weak(std::move(node)) : Expr(std::move(node));
}

/// Integers are whole already, and keep their type.
Expr to_whole(Op op, const Expr& x) { return is_float(x.dtype()) ? elementwise(op, {x}) : x; }

Expr swapped_comparison(std::string_view operation, Op op, const Expr& a, const Expr& b) {
  common_shape(operation, a.shape(), b.shape());
  return elementwise(op, {b, a});
}

Expr truth(const Expr& x) { return x.dtype() == bool_ ? x : x != 0; }

/// The table's row would step to the next float32.
Expr narrow_nextafter(const Expr& from, const Expr& to) {
  const DType dtype = from.dtype();
  const FloatInfo format = finfo(dtype);
  const Expr size = abs(from);
  // This is within half a step of the gap on either side, even at a power of two.
  const Expr gap = maximum(size * (0.625 * format.eps), format.smallest_normal * format.eps);
  const Expr side = where(from == 0, to, from);
  const Expr next = where((to > from) == (side > 0), size + gap,
                          where(isinf(from), converted(format.max, dtype), size - gap));
  return astype(
      where((from < to) | (from > to), copysign(next, side), where(isnan(from), from, to)), dtype);
}

}  // namespace

Expr abs(const Expr& x) { return elementwise(Op::abs, {x}); }
Expr acos(const Expr& x) { return elementwise(Op::acos, {x}); }
Expr acosh(const Expr& x) { return elementwise(Op::acosh, {x}); }
Expr asin(const Expr& x) { return elementwise(Op::asin, {x}); }
Expr asinh(const Expr& x) { return elementwise(Op::asinh, {x}); }
Expr atan(const Expr& x) { return elementwise(Op::atan, {x}); }
Expr atanh(const Expr& x) { return elementwise(Op::atanh, {x}); }
Expr cos(const Expr& x) { return elementwise(Op::cos, {x}); }
Expr cosh(const Expr& x) { return elementwise(Op::cosh, {x}); }
Expr erf(const Expr& x) { return elementwise(Op::erf, {x}); }
Expr exp(const Expr& x) { return elementwise(Op::exp, {x}); }
Expr expm1(const Expr& x) { return elementwise(Op::expm1, {x}); }
Expr isfinite(const Expr& x) { return elementwise(Op::isfinite, {x}); }
Expr isinf(const Expr& x) { return elementwise(Op::isinf, {x}); }
Expr isnan(const Expr& x) { return elementwise(Op::isnan, {x}); }
Expr log(const Expr& x) { return elementwise(Op::log, {x}); }
Expr log10(const Expr& x) { return elementwise(Op::log10, {x}); }
Expr log1p(const Expr& x) { return elementwise(Op::log1p, {x}); }
Expr log2(const Expr& x) { return elementwise(Op::log2, {x}); }
Expr negative(const Expr& x) { return elementwise(Op::negative, {x}); }
Expr rsqrt(const Expr& x) { return elementwise(Op::rsqrt, {x}); }
Expr sign(const Expr& x) { return elementwise(Op::sign, {x}); }
Expr signbit(const Expr& x) { return elementwise(Op::signbit, {x}); }
Expr sin(const Expr& x) { return elementwise(Op::sin, {x}); }
Expr sinh(const Expr& x) { return elementwise(Op::sinh, {x}); }
Expr sqrt(const Expr& x) { return elementwise(Op::sqrt, {x}); }
Expr stop_gradient(const Expr& x) { return elementwise(Op::stop_gradient, {x}); }
Expr tan(const Expr& x) { return elementwise(Op::tan, {x}); }
Expr tanh(const Expr& x) { return elementwise(Op::tanh, {x}); }

Expr ceil(const Expr& x) { return to_whole(Op::ceil, x); }
Expr floor(const Expr& x) { return to_whole(Op::floor, x); }
Expr round(const Expr& x) { return to_whole(Op::round, x); }
Expr trunc(const Expr& x) { return to_whole(Op::trunc, x); }

Expr bitwise_invert(const Expr& x) {
  return x.dtype() == bool_ ? !x : elementwise(Op::bitwise_invert, {x});
}
Expr logical_not(const Expr& x) { return x == false; }
Expr conj(const Expr& x) { return x; }
Expr imag(const Expr& x) { return zeros_like(x); }
Expr positive(const Expr& x) { return x; }
Expr real(const Expr& x) { return x; }
Expr reciprocal(const Expr& x) { return 1 / x; }
Expr square(const Expr& x) { return x * x; }

Expr add(const Expr& a, const Expr& b) { return elementwise(Op::add, {a, b}); }
Expr atan2(const Expr& a, const Expr& b) { return elementwise(Op::atan2, {a, b}); }
Expr bitwise_and(const Expr& a, const Expr& b) { return elementwise(Op::bitwise_and, {a, b}); }
Expr bitwise_left_shift(const Expr& a, const Expr& b) {
  return elementwise(Op::bitwise_left_shift, {a, b});
}
Expr bitwise_or(const Expr& a, const Expr& b) { return elementwise(Op::bitwise_or, {a, b}); }
Expr bitwise_right_shift(const Expr& a, const Expr& b) {
  return elementwise(Op::bitwise_right_shift, {a, b});
}
Expr bitwise_xor(const Expr& a, const Expr& b) { return elementwise(Op::bitwise_xor, {a, b}); }
Expr copysign(const Expr& a, const Expr& b) { return elementwise(Op::copysign, {a, b}); }
Expr divide(const Expr& a, const Expr& b) { return elementwise(Op::divide, {a, b}); }
Expr equal(const Expr& a, const Expr& b) { return elementwise(Op::equal, {a, b}); }
Expr floor_divide(const Expr& a, const Expr& b) { return elementwise(Op::floor_divide, {a, b}); }
Expr hypot(const Expr& a, const Expr& b) { return elementwise(Op::hypot, {a, b}); }
Expr less(const Expr& a, const Expr& b) { return elementwise(Op::less, {a, b}); }
Expr less_equal(const Expr& a, const Expr& b) { return elementwise(Op::less_equal, {a, b}); }
Expr logaddexp(const Expr& a, const Expr& b) { return elementwise(Op::logaddexp, {a, b}); }
Expr maximum(const Expr& a, const Expr& b) { return elementwise(Op::maximum, {a, b}); }
Expr minimum(const Expr& a, const Expr& b) { return elementwise(Op::minimum, {a, b}); }
Expr multiply(const Expr& a, const Expr& b) { return elementwise(Op::multiply, {a, b}); }
Expr not_equal(const Expr& a, const Expr& b) { return elementwise(Op::not_equal, {a, b}); }
Expr remainder(const Expr& a, const Expr& b) { return elementwise(Op::remainder, {a, b}); }
Expr subtract(const Expr& a, const Expr& b) { return elementwise(Op::subtract, {a, b}); }

Expr greater(const Expr& a, const Expr& b) { return swapped_comparison("greater", Op::less, a, b); }
Expr greater_equal(const Expr& a, const Expr& b) {
  return swapped_comparison("greater_equal", Op::less_equal, a, b);
}
Expr logical_and(const Expr& a, const Expr& b) { return truth(a) & truth(b); }
Expr logical_or(const Expr& a, const Expr& b) { return truth(a) | truth(b); }
Expr logical_xor(const Expr& a, const Expr& b) { return truth(a) ^ truth(b); }

Expr logistic(const Expr& a, const Expr& b) { return elementwise(Op::logistic, {a, b}); }

Expr multiply_add(const Expr& a, const Expr& b, const Expr& c) {
  return elementwise(Op::multiply_add, {a, b, c});
}

Expr nextafter(const Expr& a, const Expr& b) {
  const DType dtype = common_type(std::array{a, b});
  if (!is_narrow_float(dtype)) return elementwise(Op::nextafter, {a, b});
  common_shape("nextafter", a.shape(), b.shape());
  return narrow_nextafter(astype(a, dtype), astype(b, dtype));
}

Expr pow(const Expr& a, const Expr& b) {
  const std::optional<double> exponent = b.is_weak() ? known_double(b) : std::nullopt;
  if (!exponent || a.is_weak()) return elementwise(Op::pow, {a, b});
  // The usual exponents cost an instruction or two, not sixty.
  const Expr x = converted(a, operand_type(info(Op::pow), std::array{a, b}, false));
  if (!is_float(x.dtype()) && *exponent < 0) {
    fail("pow: {} cannot be raised to the negative power {}", name(x.dtype()), *exponent);
  }
  if (*exponent == 0) return filled_like(x, x.shape(), 1);
  if (*exponent == 1) return positive(x);
  if (*exponent == 2) return square(x);
  if (*exponent == 3) return square(x) * x;
  if (*exponent == 4) return square(square(x));
  if (*exponent == 0.5) return sqrt(x);
  if (*exponent == -0.5) return rsqrt(x);
  if (*exponent == -1) return reciprocal(x);
  return elementwise(Op::pow, {x, b});
}

Expr where(const Expr& condition, const Expr& a, const Expr& b) {
  return elementwise(Op::where, {truth(condition), a, b});
}

Expr clip(const Expr& x, const std::optional<Expr>& min, const std::optional<Expr>& max) {
  // A bound beyond the end of x's type, on its own side, clips nothing.
  const auto binds = [&](const std::optional<Expr>& bound, int side) {
    if (bound) common_shape("clip", x.shape(), bound->shape());
    return bound && (fits(*bound, x.dtype()) || *known_double(*bound) * side < 0);
  };
  const Expr raised = binds(min, -1) ? maximum(x, *min) : x;
  return binds(max, 1) ? minimum(raised, *max) : raised;
}

std::span<const UnaryFunction> unary_functions() {
  static constexpr auto functions =
      std::to_array<UnaryFunction>({{"abs", abs},
                                    {"acos", acos},
                                    {"acosh", acosh},
                                    {"asin", asin},
                                    {"asinh", asinh},
                                    {"atan", atan},
                                    {"atanh", atanh},
                                    {"bitwise_invert", bitwise_invert},
                                    {"ceil", ceil},
                                    {"conj", conj},
                                    {"cos", cos},
                                    {"cosh", cosh},
                                    {"erf", erf},
                                    {"exp", exp},
                                    {"expm1", expm1},
                                    {"floor", floor},
                                    {"imag", imag},
                                    {"isfinite", isfinite},
                                    {"isinf", isinf},
                                    {"isnan", isnan},
                                    {"log", log},
                                    {"log10", log10},
                                    {"log1p", log1p},
                                    {"log2", log2},
                                    {"logical_not", logical_not},
                                    {"negative", negative},
                                    {"positive", positive},
                                    {"real", real},
                                    {"reciprocal", reciprocal},
                                    {"round", round},
                                    {"rsqrt", rsqrt},
                                    {"sign", sign},
                                    {"signbit", signbit},
                                    {"sin", sin},
                                    {"sinh", sinh},
                                    {"sqrt", sqrt},
                                    {"square", square},
                                    {"stop_gradient", stop_gradient},
                                    {"tan", tan},
                                    {"tanh", tanh},
                                    {"trunc", trunc}});
  return functions;
}

std::span<const BinaryFunction> binary_functions() {
  static constexpr auto functions =
      std::to_array<BinaryFunction>({{"add", add},
                                     {"atan2", atan2},
                                     {"bitwise_and", bitwise_and},
                                     {"bitwise_left_shift", bitwise_left_shift},
                                     {"bitwise_or", bitwise_or},
                                     {"bitwise_right_shift", bitwise_right_shift},
                                     {"bitwise_xor", bitwise_xor},
                                     {"copysign", copysign},
                                     {"divide", divide},
                                     {"equal", equal},
                                     {"floor_divide", floor_divide},
                                     {"greater", greater},
                                     {"greater_equal", greater_equal},
                                     {"hypot", hypot},
                                     {"less", less},
                                     {"less_equal", less_equal},
                                     {"logaddexp", logaddexp},
                                     {"logical_and", logical_and},
                                     {"logical_or", logical_or},
                                     {"logical_xor", logical_xor},
                                     {"maximum", maximum},
                                     {"minimum", minimum},
                                     {"multiply", multiply},
                                     {"nextafter", nextafter},
                                     {"not_equal", not_equal},
                                     {"pow", pow},
                                     {"remainder", remainder},
                                     {"subtract", subtract}});
  return functions;
}

}  // namespace warpfuse
