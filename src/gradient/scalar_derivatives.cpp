// The derivative of each row of the operation table.
#include <numbers>

#include "gradient/derivatives.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Equal operands share. They are compared wide, since a comparison would round them.
Expr unless_beaten(const Expr& low, const Expr& high, const Expr& g) {
  const Expr a = widened(low), b = widened(high);
  return where(a < b, 0, where(a == b, 0.5 * g, g));
}

Expr power_gradient(const Expr& a, const Expr& b, const Expr& y, bool of_base, const Expr& g) {
  // Both slopes are zero where the formulas would multiply zero by infinity.
  if (of_base) {
    const std::optional<double> known = known_double(b);
    if (known) return *known == 0 ? filled_like(g, g.shape(), 0) : g * (b * pow(a, *known - 1));
    return g * (b * pow(where((widened(b) == 0) & (widened(a) == 0), 1, a), b - 1));
  }
  return g * (y * log(where((widened(a) == 0) & (widened(b) >= 0), 1, a)));
}

}  // namespace

bool has_derivative(Op op) {
  using enum Op;
  return op != stop_gradient && op != floor_divide && op != sign && op != floor && op != ceil &&
         op != round && op != trunc;
}

Gradient map_gradient(const NodePtr& map, int i, const Expr& cotangent) {
  // The result is y = op(a, b), and g is its cotangent.
  const auto value = [&](const NodePtr& node) {
    return is_float(node->dtype) ? converted(Expr(node), cotangent_type(node->dtype)) : Expr(node);
  };
  const Expr& g = cotangent;
  const Expr y = value(map), a = value(map->operands.front()), b = value(map->operands.back());
  const bool first = i == 0;
  switch (map->as<kind::Map>()->op) {
    case Op::copy:
    case Op::cast:
    case Op::convert:
    case Op::add: return g;
    case Op::alias: return i + 1 == std::ssize(map->operands) ? g : Gradient();
    case Op::where: return i == 1 ? where(a, g, 0) : where(a, 0, g);
    case Op::subtract: return first ? g : -g;
    case Op::multiply:
      if (map->operands[0] == map->operands[1]) return first ? (g + g) * a : Gradient();
      return g * (first ? b : a);
    case Op::multiply_add: return i == 2 ? g : g * value(map->operands[1 - i]);
    case Op::divide: return first ? g / b : -(g / b) * y;
    case Op::remainder: return first ? g : -g * floor_divide(a, b);
    case Op::pow: return power_gradient(a, b, y, first, g);
    case Op::maximum: return first ? unless_beaten(a, b, g) : unless_beaten(b, a, g);
    case Op::minimum: return first ? unless_beaten(b, a, g) : unless_beaten(a, b, g);
    case Op::negative: return -g;
    case Op::abs: return g * sign(a);
    case Op::copysign: return first ? g * (sign(a) * sign(y)) : Gradient();
    case Op::nextafter: return first ? g : Gradient();
    case Op::sqrt: return 0.5 * g / y;
    case Op::rsqrt: return -0.5 * g * y * y * y;
    case Op::hypot: return g * ((first ? a : b) / y);
    case Op::exp: return g * y;
    case Op::expm1: return g * exp(a);
    case Op::log: return g / a;
    case Op::log1p: return g / (1 + a);
    case Op::log2: return g / (a * std::numbers::ln2);
    case Op::log10: return g / (a * std::numbers::ln10);
    case Op::logaddexp: return logistic(g, first ? b - a : a - b);
    case Op::sin: return g * cos(a);
    case Op::cos: return -g * sin(a);
    case Op::tan: return g * (1 + y * y);
    case Op::asin: return g * rsqrt((1 - a) * (1 + a));
    case Op::acos: return -g * rsqrt((1 - a) * (1 + a));
    case Op::atan: return g / (1 + a * a);
    case Op::atan2: return g * ((first ? b : -a) / hypot(a, b) / hypot(a, b));
    case Op::sinh: return g * cosh(a);
    case Op::cosh: return g * sinh(a);
    case Op::tanh: return g * (1 - y * y);
    case Op::asinh: return g / hypot(a, 1);
    case Op::acosh: return g * (rsqrt(a - 1) * rsqrt(a + 1));
    case Op::atanh: return g / ((1 - a) * (1 + a));
    case Op::erf: return g * (2 * std::numbers::inv_sqrtpi * exp(-(a * a)));
    case Op::logistic: {
      const Expr share = logistic(1, b);
      return first ? g * share : g * share * (a * (share - 1));
    }
    default: fail("internal error: {} has no derivative", name(*map));
  }
}

}  // namespace warpfuse
