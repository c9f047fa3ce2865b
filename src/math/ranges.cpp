#include "math/ranges.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace warpfuse {
namespace {

/// A bound comes of the last few operations, and the graph may be as deep as a whole model.
constexpr int deepest_formula = 48;

ValueRange hull(ValueRange a, ValueRange b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}
ValueRange operator-(ValueRange a) { return {-a.high, -a.low}; }
ValueRange operator+(ValueRange a, ValueRange b) { return {a.low + b.low, a.high + b.high}; }
ValueRange operator*(ValueRange a, ValueRange b) {
  const auto times = [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto [low, high] = std::minmax(
      {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return {low, high};
}
ValueRange inverse(ValueRange a) {
  return a.low > 0 || a.high < 0 ? ValueRange{1 / a.high, 1 / a.low} : ValueRange{};
}
ValueRange magnitude(ValueRange a) {
  return {std::max({a.low, -a.high, 0.0}), std::max(-a.low, a.high)};
}
ValueRange exponential(ValueRange a) { return {std::exp(a.low), std::exp(a.high)}; }
ValueRange logarithm(ValueRange a) { return {std::log(std::max(a.low, 0.0)), std::log(a.high)}; }
ValueRange larger(ValueRange a, ValueRange b) {
  return {std::max(a.low, b.low), std::max(a.high, b.high)};
}

class RangeFinder {
 public:
  ValueRange of(const Node& node, int depth) {
    if (const auto known = ranges_.find(&node); known != ranges_.end()) return known->second;
    ValueRange range = depth < deepest_formula ? found(node, depth + 1) : ValueRange{};
    if (std::isnan(range.low) || std::isnan(range.high)) range = {};
    return ranges_[&node] = range;
  }

 private:
  ValueRange found(const Node& node, int depth) {
    if (const auto* constant = node.as<kind::Constant>()) {
      const double value =
          std::visit([](auto number) { return static_cast<double>(number); }, constant->value);
      return {value, value};
    }
    if (node.dtype == bool_) return {0, 1};
    if (node.is<kind::Iota>()) return {0, static_cast<double>(node.size() - 1)};
    if (node.is<kind::Map>()) return of_map(node, depth);
    if (node.is<kind::Gather>()) return hull(of(*node.operands[0], depth), {0, 0});
    if (!node.is<kind::View, kind::Reshape, kind::Concat, kind::Materialize>()) return {};
    ValueRange all = of(*node.operands[0], depth);
    for (const NodePtr& part : node.operands) all = hull(all, of(*part, depth));
    return all;
  }

  ValueRange of_map(const Node& node, int depth) {
    const ValueRange exact = unwrapped(node, depth);
    if (is_float(node.dtype)) return exact;
    const IntegerInfo type = iinfo(node.dtype);
    const bool fits =
        exact.low > static_cast<double>(type.min) - 1 && exact.high < static_cast<double>(type.max);
    return fits ? ValueRange{std::floor(exact.low), std::ceil(exact.high)} : ValueRange{};
  }

  ValueRange unwrapped(const Node& node, int depth) {
    const auto operand = [&](int i) { return of(*node.operands[i], depth); };
    constexpr ValueRange one{1, 1};
    switch (node.as<kind::Map>()->op) {
      case Op::copy:
      case Op::cast:
      case Op::convert:
      case Op::alias:
      case Op::stop_gradient: return operand(0);
      case Op::where: return hull(where_true(node, depth), operand(2));
      case Op::add: return operand(0) + operand(1);
      case Op::subtract: return operand(0) + -operand(1);
      case Op::negative: return -operand(0);
      case Op::multiply:
        if (node.operands[0] != node.operands[1]) return operand(0) * operand(1);
        return magnitude(operand(0)) * magnitude(operand(0));
      case Op::divide: return operand(0) * inverse(operand(1));
      case Op::maximum: return larger(operand(0), operand(1));
      case Op::minimum: return -larger(-operand(0), -operand(1));
      case Op::abs: return magnitude(operand(0));
      case Op::sqrt: return exponential(logarithm(operand(0)) * ValueRange{0.5, 0.5});
      case Op::pow:
        return operand(0).low >= 0 ? exponential(logarithm(operand(0)) * operand(1)) : ValueRange{};
      case Op::exp: return exponential(operand(0));
      case Op::log: return logarithm(operand(0));
      case Op::log1p:
        return {std::log1p(std::max(operand(0).low, -1.0)), std::log1p(operand(0).high)};
      case Op::logaddexp: return larger(operand(0), operand(1)) + ValueRange{0, 1};
      case Op::logistic: return operand(0) * inverse(one + exponential(operand(1)));
      default: return {};
    }
  }

  /// `x` is positive where `x`, or a positive multiple of it, is above a threshold, as in softplus.
  ValueRange where_true(const Node& where, int depth) {
    const NodePtr& x = where.operands[1];
    const Node& condition = *where.operands[0];
    const ValueRange range = of(*x, depth);
    if (!is_float(x->dtype) || !is_map(condition, Op::less) ||
        of(*condition.operands[0], depth).low < 0) {
      return range;
    }
    const Node& above = *condition.operands[1];
    const bool is_multiple = is_map(above, Op::multiply) && above.operands[0] == x &&
                             of(*above.operands[1], depth).low >= 0;
    return &above == x.get() || is_multiple ? larger(range, {0, 0}) : range;
  }

  std::unordered_map<const Node*, ValueRange> ranges_;
};

}  // namespace

ValueRange value_range(const Node& node) { return RangeFinder().of(node, 0); }

}  // namespace warpfuse
