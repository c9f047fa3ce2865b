#include "plan/epilogue.hpp"

#include <algorithm>

#include "graph/internal_math.hpp"
#include "graph/products.hpp"
#include "graph/rounding.hpp"
#include "graph/views.hpp"
#include "kernels/matmul/product.hpp"
#include "plan/layout.hpp"
#include "plan/rewrite.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

/// How many operations a pick is moved past. Each may triple the work of looking.
constexpr int max_pick_depth = 6;

const Node* under_reshape(const NodePtr& node) {
  return node->is<kind::Reshape>() ? node->operands[0].get() : node.get();
}

/// Whether a view takes half of a product's columns, as when two weights are stored as one.
bool halves_a_product(const Node& node, const Gpu& gpu) {
  const auto* view = node.as<kind::View>();
  if (view == nullptr) return false;
  const Node& whole = *node.operands[0];
  const Node& product = *under_reshape(node.operands[0]);
  return has_matmul_kernel(product, gpu) &&
         Product::operand(product, Product::first_scales + 1) == nullptr &&
         node.shape.size() == whole.shape.size() && whole.shape.back() == product.shape.back() &&
         keeps_rows(view->axes, whole.shape) && 2 * node.size() == whole.size() &&
         2 * node.shape.back() == whole.shape.back() &&
         view->axes.back().axis == std::ssize(node.shape) - 1 && view->axes.back().step > 0;
}

NodePtr product_of_half(const Node& half) {
  const Node& product = *under_reshape(half.operands[0]);
  const AxisSource& columns = half.as<kind::View>()->axes.back();
  Shape shape = product.shape;
  shape.back() = half.shape.back();
  std::vector<NodePtr> operands = product.operands;
  operands[1] = slice(operands[1], static_cast<int>(operands[1]->shape.size()) - 1, columns.start,
                      shape.back(), columns.step);
  return reshape(make_node(product.kind, product.dtype, shape, operands), half.shape);
}

/// The wide sums of the parts of k are added in a fixed order, by the kernel that follows.
NodePtr in_parts(const Node& product, int parts) {
  Shape shape = product.shape;
  shape.insert(shape.begin(), parts);
  kind::Matmul how = *product.as<kind::Matmul>();
  how.parts = parts;
  const Expr total =
      sum(Expr(make_node(how, compute_type(product.dtype), shape, product.operands)), 0);
  return make_node(kind::Map{Op::convert}, product.dtype, product.shape, {total.node()});
}

/// `f(permuted(x), y)` as `permuted(f(x, unpermuted(y)))`.
NodePtr under_permutation(const Node& map, const Node& permuted) {
  const Shape& shape = permuted.operands[0]->shape;
  const AxisMap& axes = permuted.as<kind::View>()->axes;
  AxisMap inverse(map.shape.size());
  for (int axis = 0; axis < std::ssize(axes); ++axis) {
    if (axes[axis].axis >= 0) inverse[axes[axis].axis] = {.step = 1, .axis = axis};
  }
  std::vector<NodePtr> operands = map.operands;
  for (NodePtr& operand : operands) operand = view(operand, shape, inverse);
  return view(make_node(map.kind, map.dtype, shape, operands), map.shape, axes);
}

/// The pick as a sum along the row, of zeros and that element.
NodePtr picked_by_sum(const Expr& source, const NodePtr& indices, OutOfRange out_of_range) {
  return sum(only_picked(source, indices, out_of_range), -1, true).node();
}

bool same_along_rows(const NodePtr& node) {
  const auto* view = node->as<kind::View>();
  if (view == nullptr) return node->is<kind::Constant>();
  return std::ranges::count(view->axes, std::ssize(node->shape) - 1, &AxisSource::axis) == 0;
}

/// One element of each row of `source`, in a form that an epilogue can compute; or null. From
/// `f(product, statistic)`, as in a log-softmax, it picks first and applies `f` afterwards.
NodePtr picked(const NodePtr& source, const NodePtr& indices, OutOfRange out_of_range,
               const Epilogues& epilogues, int depth = 0) {
  if (!is_float(source->dtype) || !epilogues.depends_on_one(source)) return nullptr;
  if (const Node* product = epilogues.product_of(source)) {
    const bool along_rows =
        product->shape.back() > 1 && product->shape.back() == source->shape.back();
    return along_rows ? picked_by_sum(Expr(source), indices, out_of_range) : nullptr;
  }
  // An ignored index gives zero, not f of zero.
  if (!source->is<kind::Map>() || out_of_range == OutOfRange::ignore || depth == max_pick_depth ||
      std::ranges::all_of(source->operands, same_along_rows)) {
    return nullptr;
  }
  std::vector<NodePtr> operands = source->operands;
  for (NodePtr& operand : operands) {
    operand = same_along_rows(operand)
                  ? slice(operand, static_cast<int>(operand->shape.size()) - 1, 0, 1)
                  : picked(operand, indices, out_of_range, epilogues, depth + 1);
    if (!operand) return nullptr;
  }
  return make_node(source->kind, source->dtype, operands[0]->shape, operands);
}

}  // namespace

void Epilogues::add(const Node& node) {
  if (node.is<kind::Matmul>()) {
    if (has_matmul_kernel(node, gpu_)) products_[&node] = &node;
    return;
  }
  std::optional<const Node*> product;
  for (const NodePtr& operand : node.operands) {
    const auto found = products_.find(operand.get());
    if (found != products_.end() && product != nullptr) product = found->second;
  }
  if (product) products_[&node] = node.is<kind::Map, kind::Reshape>() ? *product : nullptr;
}

const Node* Epilogues::product_of(const NodePtr& node) const {
  const auto found = products_.find(node.get());
  return found == products_.end() ? nullptr : found->second;
}

bool Epilogues::permutes_one(const Node& node) const {
  return is_permutation(node) && product_of(node.operands[0]) != nullptr;
}

std::vector<NodePtr> rewrite_for_epilogues(const std::vector<NodePtr>& outputs, const Gpu& gpu) {
  if (!gpu.fuses_products()) return outputs;
  const std::vector<NodePtr> order = topological_order(outputs);

  NodeSet has_epilogue;  // products that some arithmetic reads
  NodeSet needed_whole;
  const auto need = [&](const NodePtr& node) {
    if (under_reshape(node)->is<kind::Matmul>()) needed_whole.insert(under_reshape(node));
  };
  std::ranges::for_each(outputs, need);
  for (const NodePtr& node : order) {
    if (node->is<kind::Reshape>() || halves_a_product(*node, gpu)) continue;
    for (const NodePtr& operand : node->operands) {
      need(operand);
      const Node* source = view_source(operand.get());
      if (node->is<kind::Map>() && source->is<kind::Matmul>()) has_epilogue.insert(source);
    }
  }

  Epilogues epilogues(gpu);
  const auto rule = [&](const Node& old, const NodePtr& node) {
    if (has_matmul_kernel(old, gpu) &&
        (has_epilogue.contains(&old) || Product::of(old).is_quantized())) {
      const int parts = choose_parts(ProductShape(old), gpu);
      if (parts > 1 && node->shape.size() < max_rank) return in_parts(*node, parts);
    } else if (halves_a_product(*node, gpu)) {
      if (!needed_whole.contains(under_reshape(old.operands[0]))) return product_of_half(*node);
    } else if (node->is<kind::Map>()) {
      const auto permuted = std::ranges::find_if(
          node->operands, [&](const NodePtr& operand) { return epilogues.permutes_one(*operand); });
      const auto in_step = [&](const NodePtr& operand) {
        return !epilogues.depends_on_one(operand) || operand->kind == (*permuted)->kind;
      };
      if (permuted != node->operands.end() && std::ranges::all_of(node->operands, in_step)) {
        return under_permutation(*node, **permuted);
      }
    } else if (const auto* gather = node->as<kind::Gather>()) {
      const NodePtr indices = picks(*node);
      const NodePtr found =
          indices ? picked(node->operands[0], indices, gather->out_of_range, epilogues) : nullptr;
      if (found) return reshape(found, node->shape);
    }
    return node;
  };
  return transform(outputs, order, [&](const Node& old, const NodePtr& node) {
    NodePtr result = rule(old, node);
    if (result != node && !result->operands.empty()) epilogues.add(*result->operands[0]);
    epilogues.add(*result);
    return result;
  });
}

}  // namespace warpfuse
