#include "gradient/derivatives.hpp"

#include <algorithm>
#include <numeric>

#include "graph/views.hpp"
#include "math/internal_math.hpp"
#include "math/places.hpp"
#include "math/products.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

// ---- Views

/// With `step - 1` zeros between neighbours.
Expr spread_out(const Expr& x, int axis, std::int64_t step) {
  const std::int64_t count = x.shape()[axis];
  const Shape& shape = x.shape();
  const Expr pairs = reshape(x, {element_count({shape.begin(), shape.begin() + axis + 1}), 1, -1});
  Shape spread = shape;
  spread[axis] *= step;
  const Expr padded = reshape(among_zeros({{0, pairs}}, 1, step), spread);
  return Expr(slice(padded.node(), axis, 0, (count - 1) * step + 1));
}

// ---- Gathers and scatters

Expr gather_gradient(const Node& node, const Expr& g) {
  const auto& how = *node.as<kind::Gather>();
  const Shape& shape = node.operands[0]->shape;
  // A `where` fuses into the row's other work, as in a cross entropy, and a scatter would not.
  if (const NodePtr columns = picks(node)) {
    Shape rows = shape;
    rows.back() = 1;
    return where(is_picked(shape, columns, how.out_of_range), reshape(g, rows), 0);
  }
  return Places(node).update(filled_like(g, shape, 0), Update::add, g);
}

Expr scatter_gradient(const Node& node, int i, const Expr& g) {
  const auto& how = *node.as<kind::Scatter>();
  const Places places(node);
  const bool adds = how.update == Update::add;
  if (i == 0)
    return adds ? g : places.update(g, Update::set, filled_like(g, places.shape, 0), how.unique);
  if (adds || how.unique) return places.read(g);
  // Of several values set in one place, only the last had any effect.
  const Expr number = reshape(arange(element_count(places.shape)), places.shape);
  const Expr winners = places.update(full(node.shape, -1), Update::set, number);
  return where(places.read(winners) == number, places.read(g), 0);
}

// ---- Reductions and products

/// A tree of multiplications has the right derivatives of every order, even where factors are zero.
Expr product_gradient(const Expr& x, const std::vector<int>& axes, const Expr& g) {
  std::vector<int> front(axes.size());
  std::iota(front.begin(), front.end(), 0);
  const Expr factors = variable(x);
  Expr level = reshape(moveaxis(factors, axes, front), {-1, g.size()});
  for (std::int64_t count = level.shape()[0]; count > 1; count = level.shape()[0]) {
    const std::int64_t half = count / 2;
    const Expr pairs = level[Slice{0, half}] * level[Slice{half, 2 * half}];
    level = concat({pairs, level[Slice{2 * half}]});
  }
  return *gradients({level}, {reshape(g, level.shape())}, {factors})[0];
}

Expr reduce_gradient(const Node& node, const Expr& g) {
  const Expr x(node.operands[0]);
  std::vector<int> axes;
  for (int axis = 0; axis < x.ndim(); ++axis) {
    if (node.shape[axis] == 1) axes.push_back(axis);
  }
  const Reduction reduction = node.as<kind::Reduce>()->reduction;
  if (reduction == Reduction::sum) return broadcast_to(g, x.shape());
  if (reduction == Reduction::prod) return product_gradient(widened(x), axes, widened(g));
  // The extremum is found again: one kept from a forward pass might differ from a recomputed x in
  // its last bit, and match nothing.
  const Expr extremum(make_node(node.kind, node.dtype, node.shape, node.operands));
  const Expr hits = (x == extremum) | isnan(x);
  return where(hits, widened(g) / sum(hits, axes, true), 0);
}

/// The gradient of operand `i` of a product with no scales.
Product gradient_product(const Product& of, int i, const Expr& g) {
  using enum kind::Matmul::Control;
  const Expr &a = of.a.values, &b = of.b.values;
  Product product{of.how, of.dtype, {i == 0 ? g : a.mT()}, {i == 0 ? b.mT() : g}, of.control};
  if (of.how.control == groups_rows && i == 1) product.how.control = groups_k;
  if (of.how.control == groups_k) product.how.control = groups_rows;
  return product;
}

Expr matmul_gradient(const Node& node, int i, const Expr& g) {
  using enum kind::Matmul::Control;
  const Product forward = Product::of(node);
  if (forward.is_quantized()) {
    Node copy = node;
    const Expr operand = variable(Expr(node.operands[i]));
    copy.operands[i] = operand.node();
    return *gradients({Product::of(copy).dequantized().result()}, {g}, {operand})[0];
  }
  const Product product = gradient_product(forward, i, converted(g, node.dtype));
  // The gradient of `w.mT` is computed transposed, so that the two views cancel. In a product of
  // grouped rows, the groups' matrices must be on the right.
  const bool turned = product.how.control == groups_rows ? product.a.values.ndim() == 3
                                                         : transposes(*node.operands[i]);
  if (!turned) return product.result();
  return Product{product.how, product.dtype, product.b.mT(), product.a.mT(), product.control}
      .result()
      .mT();
}

}  // namespace

Expr among_zeros(const std::map<std::int64_t, Expr>& slabs, int axis, std::int64_t length) {
  const Expr& any = slabs.begin()->second;
  Nodes parts;
  std::int64_t end = 0;
  const auto fill_to = [&](std::int64_t start) {
    Shape gap = any.shape();
    gap[axis] = start - end;
    parts.push_back(filled_like(any, gap, 0).node());
  };
  for (const auto& [start, values] : slabs) {
    fill_to(start);
    parts.push_back(values.node());
    end = start + values.shape()[axis];
  }
  fill_to(length);
  return Expr(join(std::move(parts), axis));
}

Slab view_gradient(const Node& node, const Expr& cotangent) {
  const AxisMap& axes = node.as<kind::View>()->axes;
  const Shape& source = node.operands[0]->shape;
  std::vector<int> repeated;
  bool is_diagonal = false;
  for (int axis = 0; axis < cotangent.ndim(); ++axis) {
    const auto readers = std::ranges::count(axes, axis, &AxisSource::axis);
    if (readers == 0) repeated.push_back(axis);
    is_diagonal |= readers > 1;
  }
  const Expr summed = sum(cotangent, repeated, true);
  if (is_diagonal) {
    return {Expr(make_node(kind::Scatter{axes, {}, Update::set, true}, summed.dtype(), source,
                           {filled_like(summed, source, 0).node(), summed.node()}))};
  }

  // The elements that were read, in the order in which they lie in the source.
  Shape read(source.size(), 1);
  std::vector<std::int64_t> starts;
  AxisMap back(node.shape.size());
  for (int axis = 0; const AxisSource& from : axes) {
    if (from.axis >= 0) {
      read[axis] = node.shape[from.axis];
      back[from.axis] = {from.step < 0 ? read[axis] - 1 : 0, from.step < 0 ? -1 : 1, axis};
    }
    starts.push_back(from.start + std::min<std::int64_t>(from.step, 0) * (read[axis++] - 1));
  }
  Slab slab{Expr(view(summed.node(), read, back))};
  for (int axis = 0; axis < std::ssize(source); ++axis) {
    if (read[axis] == source[axis]) continue;
    if (slab.axis >= 0)
      slab.values = among_zeros({{slab.start, slab.values}}, slab.axis, source[slab.axis]);
    const std::int64_t step = std::abs(axes[axis].step);
    slab = {step > 1 ? spread_out(slab.values, axis, step) : slab.values, axis, starts[axis]};
  }
  return slab;
}

Gradient operand_gradient(const NodePtr& node, int i, const Expr& cotangent) {
  const Expr& g = cotangent;
  const Shape& shape = node->operands[i]->shape;
  const auto part = [&](const kind::Concat& how) -> Gradient {
    std::int64_t start = 0;
    for (int before = 0; before < i; ++before) start += node->operands[before]->shape[how.axis];
    return Expr(slice(g.node(), how.axis, start, shape[how.axis]));
  };
  return std::visit(
      Overloaded{
          [&](const kind::Map&) -> Gradient { return map_gradient(node, i, g); },
          [&](const kind::Materialize&) -> Gradient { return g; },
          [&](const kind::Reshape&) -> Gradient { return reshape(g, shape); },
          part,
          [&](const kind::Gather&) -> Gradient { return gather_gradient(*node, g); },
          [&](const kind::Scatter&) -> Gradient { return scatter_gradient(*node, i, g); },
          [&](const kind::Reduce&) -> Gradient { return reduce_gradient(*node, g); },
          [&](const kind::Matmul&) -> Gradient { return matmul_gradient(*node, i, g); },
          [&](const auto&) -> Gradient { fail("internal error: {} has no gradient", name(*node)); },
      },
      node->kind);
}

}  // namespace warpfuse
