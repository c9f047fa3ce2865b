#include "math/products.hpp"

#include <fmt/ranges.h>

#include <string>

#include "graph/views.hpp"
#include "math/blocks.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

Factor with_batch(const Factor& x, const Shape& batch) {
  const auto spread = [&](const Expr& matrices) {
    return Expr(
        broadcast(matrices.node(), with_matrix(batch, rows_in(matrices), matrices.shape().back())));
  };
  return {spread(x.values), x.scales ? std::optional(spread(*x.scales)) : std::nullopt};
}

/// The rows of all its matrices, as one matrix.
Factor stacked(const Factor& x) {
  const auto flat = [](const Expr& matrices) {
    return reshape(matrices, {-1, matrices.shape().back()});
  };
  if (!x.scales) return {flat(x.values)};
  const Shape batch = batch_of(x.values);
  const Shape of_rows = with_matrix(batch, rows_in(x.values), x.scales->shape().back());
  return {flat(x.values),
          flat(element_count(batch) > 1 ? spread_scales(*x.scales, of_rows) : *x.scales)};
}

NodePtr node_of(const Product& product, Shape shape) {
  std::vector operands{product.a.values.node(), product.b.values.node()};
  if (product.a.scales || product.b.scales || product.control) {
    for (const auto& more : {product.a.scales, product.b.scales, product.control}) {
      operands.push_back(more ? more->node() : constant(0.0, float32));
    }
  }
  return make_node(product.how, product.dtype, std::move(shape), std::move(operands));
}

kind::Matmul with_precision(const Precision& precision, DType dtype) {
  using enum kind::Matmul::Method;
  kind::Matmul how;
  if (const auto* name = std::get_if<std::string_view>(&precision)) {
    if (*name != "native" && *name != "tf32") {
      fail("matmul: the precision must be 'native', 'tf32' or a number of bits, not '{}'", *name);
    }
    how.method = *name == "tf32" && dtype == float32 ? tf32 : native;
  } else if (const int* bits = std::get_if<int>(&precision)) {
    const int most = dtype == float32 ? 24 : 53;
    if (*bits < 1 || *bits > most) {
      fail("matmul: a product of {} cannot keep {} bits: ask for 1 to {}", warpfuse::name(dtype),
           *bits, most);
    }
    how = {.method = emulated, .bits = *bits};
  }
  return itemsize(dtype) < 4 ? kind::Matmul{} : how;
}

/// Both have one type and at least two axes.
Expr plain_product(const Expr& a, const Expr& b, const kind::Matmul& how) {
  const DType dtype = a.dtype();
  // Integers are of any size, and tensor cores gain nothing on a dot product, which fuses this way.
  if (a.shape().back() > 0 && (!is_float(dtype) || (rows_in(a) == 1 && b.shape().back() == 1))) {
    return sum_in_type(expand_dims(a, -2) * expand_dims(b.mT(), -3), -1);
  }
  if (is_float(dtype) && itemsize(dtype) == 1) {  // a 16-bit product would be rounded twice
    return astype(plain_product(astype(a, float32), astype(b, float32), how), dtype);
  }
  return Product{how, dtype, {a}, {b}}.result();
}

}  // namespace

Factor Factor::mT() const {
  return {values.mT(), scales ? std::optional(scales->mT()) : std::nullopt};
}

Expr Factor::dequantized(DType dtype) const {
  // A narrow float is rounded to its own type before it is used.
  const Expr wide = values.dtype() == dtype && !scales ? values : astype(values, float32);
  return converted(scales ? wide * spread_scales(*scales, values.shape()) : wide, dtype);
}

Product Product::of(const Node& node) {
  const auto optional = [&](std::size_t i) {
    const bool has = i < node.operands.size() && !node.operands[i]->shape.empty();
    return has ? std::optional(Expr(node.operands[i])) : std::nullopt;
  };
  return {*node.as<kind::Matmul>(),
          node.dtype,
          {Expr(node.operands[0]), optional(first_scales)},
          {Expr(node.operands[1]), optional(first_scales + 1)},
          optional(control_operand)};
}

Expr Product::result() const {
  using enum kind::Matmul::Control;
  Shape batch;
  if (how.control == groups_k) {
    batch = {control->shape()[0]};
  } else if (how.control != groups_rows) {
    batch = broadcast_shapes({batch_of(a.values), batch_of(b.values)});
  }
  const Shape shape = with_matrix(batch, rows_in(a.values), b.values.shape().back());
  if (a.values.size() == 0 || b.values.size() == 0) return zeros(shape, dtype);
  if (how.control == groups_rows || how.control == groups_k) return Expr(node_of(*this, shape));
  if (element_count(batch_of(b.values)) > 1) {
    return Expr(node_of({how, dtype, with_batch(a, batch), with_batch(b, batch), control}, shape));
  }
  const Product flat{how, dtype, stacked(a), stacked(b), control};
  return reshape(Expr(node_of(flat, {rows_in(flat.a.values), shape.back()})), shape);
}

bool Product::is_quantized() const {
  return a.scales || b.scales || a.values.dtype() != dtype || b.values.dtype() != dtype;
}

Product Product::dequantized() const {
  return {how, dtype, {a.dequantized(dtype)}, {b.dequantized(dtype)}, control};
}

void check_product(std::string_view operation, const Expr& a, const Expr& b) {
  if (rows_in(b) != a.shape().back()) {
    fail("{}: the inner lengths {} and {} differ", operation, a.shape().back(), rows_in(b));
  }
  common_shape(operation, batch_of(a), batch_of(b));
}

Expr matmul(const Expr& a, const Expr& b) { return matmul(a, b, {}); }

Expr matmul(const Expr& a, const Expr& b, const Precision& precision) {
  if (autocast_type()) {
    const Expr left = autocast(a), right = autocast(b);
    const ScopedValue done(autocast_type(), {});
    return matmul(left, right, precision);
  }
  require_rank("matmul", a, 1);
  require_rank("matmul", b, 1);
  const DType dtype = result_type({a, b});
  const Expr left = converted(a.ndim() == 1 ? expand_dims(a, 0) : a, dtype);
  const Expr right = converted(b.ndim() == 1 ? expand_dims(b, 1) : b, dtype);
  check_product(fmt::format("matmul of {} by {}", a.shape(), b.shape()), left, right);
  std::vector<int> added;
  if (a.ndim() == 1) added.push_back(-2);
  if (b.ndim() == 1) added.push_back(-1);
  return squeeze(plain_product(left, right, with_precision(precision, dtype)), added);
}

}  // namespace warpfuse
