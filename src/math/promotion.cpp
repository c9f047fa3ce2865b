#include "math/promotion.hpp"

#include <cmath>

#include "graph/narrow_float.hpp"
#include "graph/views.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

int kind_rank(DType dtype) { return is_float(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

/// Whether `constant` can do the conversion now. The rest, which wrap or saturate, wait for a run.
bool folds(const Expr& x, DType dtype) {
  const auto value = known_value(x);
  if (!value) return false;
  if (!is_integer(dtype)) return true;
  const auto* integer = std::get_if<std::int64_t>(&*value);
  return integer != nullptr && *integer >= iinfo(dtype).min && *integer <= iinfo(dtype).max;
}

}  // namespace

std::optional<Number> known_value(const Expr& x) {
  const auto* constant = x.raw_node()->as<kind::Constant>();
  return constant != nullptr ? std::optional(constant->value) : std::nullopt;
}

std::optional<double> known_double(const Expr& x) {
  const auto value = known_value(x);
  if (!value) return std::nullopt;
  const Node& node = *x.raw_node();
  if (node.dtype == float32 && is_plain(node)) return node.as<kind::Constant>()->digits;
  return std::visit([](auto number) { return static_cast<double>(number); }, *value);
}

DType common_type(std::span<const Expr> values) {
  DType strong = bool_;
  DType weak = bool_;
  for (const Expr& value : values) {
    const bool yields = value.dtype() == float32 && value.raw_node()->typing == Typing::yields;
    DType& dtype = value.is_weak() || yields ? weak : strong;
    dtype = result_type(dtype, value.dtype());
  }
  return kind_rank(weak) > kind_rank(strong) ? weak : strong;
}

DType result_type(const std::vector<Expr>& values) {
  if (values.empty()) fail("result_type: there are no values");
  return common_type(values);
}

bool fits(const Expr& x, DType dtype) {
  return !x.is_weak() || !is_integer(x.dtype()) || !known_value(x) || folds(x, dtype);
}

void require_fit(std::string_view operation, const Expr& x, DType dtype) {
  if (!fits(x, dtype)) {
    fail("{}: {} is out of range for {}", operation, std::get<std::int64_t>(*known_value(x)),
         name(dtype));
  }
}

Expr converted(const Expr& x, DType dtype) {
  const NodePtr& node = x.raw_node();
  if (node->dtype == dtype) return Expr(node);
  if (dtype == float32 && (x.is_weak() || !is_float(node->dtype))) {
    const std::optional<double> known = known_double(x);
    // A longer integer would be rounded twice.
    if (known && (is_float(node->dtype) || std::abs(*known) <= 0x1p53))
      return Expr(plain_constant(*known, Typing::yields, node->shape));
    return plain_float(node, Typing::yields);
  }
  if (dtype == float64 && is_plain(*node) && node->size() > 0) {
    return converted(Expr(in_float64(node)), dtype);
  }
  if (folds(x, dtype)) return Expr(constant(*known_value(x), dtype, node->shape));
  return Expr(make_node(kind::Map{Op::convert}, dtype, node->shape, {node}));
}

Expr assignment_target(const Expr& array, const Expr& value) {
  if (array.is_weak() || array.dtype() != float32 || !is_plain(*array.node())) return array;
  if (value.dtype() == float64) return converted(array, float64);
  return is_narrow_float(value.dtype()) ? fixed(array) : array;
}

Expr cast_like(const Expr& array, const Expr& value) {
  const bool stays_plain = array.dtype() == float32 && is_plain(*array.node()) &&
                           (value.dtype() == float32 || !is_float(value.dtype()));
  return stays_plain ? limited(converted(value, float32), typing_of(array))
                     : asarray(value, array.dtype());
}

Expr filled_like(const Expr& array, const Shape& shape, const Expr& value) {
  return Expr(broadcast(cast_like(array, value).node(), shape));
}

Expr distance_from(const Expr& origin, const Expr& x) {
  const Expr wrapped = converted(x, int64) - origin;
  if (x.dtype() != int64) return widened(wrapped);
  return where((x < origin) == (wrapped < 0), widened(wrapped), widened(x) - widened(origin));
}

Expr widened_but_for_a_shift(const Expr& x, const std::vector<int>& axes) {
  if (!is_long_integer(x.dtype()) || x.size() == 0) return widened(x);
  NodePtr first = x.node();
  for (const int axis : axes) first = slice(first, axis < 0 ? axis + x.ndim() : axis, 0, 1);
  return distance_from(Expr(first), x);
}

std::optional<DType>& autocast_type() {
  static thread_local std::optional<DType> dtype;
  return dtype;
}

Expr autocast(const Expr& x) {
  const std::optional<DType> to = autocast_type();
  const bool changes = to && is_float(x.dtype()) && x.dtype() != float64 && x.dtype() != to;
  return changes ? astype(x, *to) : x;
}

Expr astype(const Expr& x, DType dtype) {
  const NodePtr& node = x.raw_node();
  // A cast of a narrow float to its own type still rounds it.
  const bool unrounded = is_narrow_float(node->dtype) && !node->is<kind::Input>();
  if (node->dtype == dtype && !unrounded) return fixed(Expr(node));
  if (dtype == float64 && is_plain(*node)) return converted(x, dtype);
  if (folds(x, dtype) && !unrounded) {
    Expr value = fixed(converted(x, dtype));
    if (!is_narrow_float(dtype)) return value;
    const double rounded = round_narrow(dtype, static_cast<float>(*known_double(value)));
    return Expr(constant(rounded, dtype, node->shape));
  }
  return Expr(make_node(kind::Map{Op::cast}, dtype, node->shape, {node}));
}

}  // namespace warpfuse
