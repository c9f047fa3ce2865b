#include "warpfuse/expr.hpp"

#include <fmt/ranges.h>

#include "graph/views.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {

Expr Expr::weak(NodePtr node) {
  Expr scalar(std::move(node));
  scalar.weak_ = true;
  return scalar;
}

Expr Expr::from_bool(bool value) { return weak(constant(std::int64_t{value}, bool_)); }
Expr Expr::from_integer(std::int64_t value) { return weak(constant(value, int64)); }
Expr Expr::from_float(double value) { return weak(constant(value, float64)); }

const Shape& Expr::shape() const { return node_->shape; }
DType Expr::dtype() const { return weak_ && node_->dtype == float64 ? float32 : node_->dtype; }
int Expr::ndim() const { return static_cast<int>(node_->shape.size()); }
std::int64_t Expr::size() const { return node_->size(); }
NodePtr Expr::node() const { return weak_ ? converted(*this, dtype()).node_ : node_; }

Expr Expr::mT() const { return matrix_transpose(*this); }
Expr Expr::T() const {
  if (ndim() != 2) fail("T: the shape {} does not have two axes; use mT or permute_dims", shape());
  return mT();
}

Expr Expr::operator[](const Index& index) const { return at(index).get(); }
At Expr::at(std::vector<Index> indices) const { return {*this, std::move(indices)}; }

Expr operator+(const Expr& a, const Expr& b) { return add(a, b); }
Expr operator-(const Expr& a, const Expr& b) { return subtract(a, b); }
Expr operator*(const Expr& a, const Expr& b) { return multiply(a, b); }
Expr operator/(const Expr& a, const Expr& b) { return divide(a, b); }
Expr operator%(const Expr& a, const Expr& b) { return remainder(a, b); }
Expr operator&(const Expr& a, const Expr& b) { return bitwise_and(a, b); }
Expr operator|(const Expr& a, const Expr& b) { return bitwise_or(a, b); }
Expr operator^(const Expr& a, const Expr& b) { return bitwise_xor(a, b); }
Expr operator<<(const Expr& a, const Expr& b) { return bitwise_left_shift(a, b); }
Expr operator>>(const Expr& a, const Expr& b) { return bitwise_right_shift(a, b); }
Expr operator==(const Expr& a, const Expr& b) { return equal(a, b); }
Expr operator!=(const Expr& a, const Expr& b) { return not_equal(a, b); }
Expr operator<(const Expr& a, const Expr& b) { return less(a, b); }
Expr operator<=(const Expr& a, const Expr& b) { return less_equal(a, b); }
Expr operator>(const Expr& a, const Expr& b) { return greater(a, b); }
Expr operator>=(const Expr& a, const Expr& b) { return greater_equal(a, b); }
Expr Expr::operator+() const { return positive(*this); }
Expr Expr::operator-() const { return negative(*this); }
Expr Expr::operator~() const { return bitwise_invert(*this); }
Expr Expr::operator!() const { return logical_not(*this); }

}  // namespace warpfuse
