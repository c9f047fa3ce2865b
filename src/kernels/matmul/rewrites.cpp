#include "kernels/matmul/rewrites.hpp"

#include <algorithm>

#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "kernels/epilogues.hpp"
#include "kernels/matmul/kernel.hpp"
#include "math/internal_math.hpp"
#include "math/products.hpp"
#include "math/promotion.hpp"
#include "step/layout.hpp"

namespace warpfuse {
namespace {

/// How many operations a pick is moved past. Each may triple the work of looking.
constexpr int max_pick_depth = 6;

const Node* under_reshape(const NodePtr& node) {
  return node->is<kind::Reshape>() ? node->operands[0].get() : node.get();
}

bool is_implicit(const Node& kernel) {
  return has_matmul_kernel(kernel) && MatmulShape(kernel).implicit;
}

/// Whether a view takes half of a product's columns, as when two weights are stored as one.
bool halves_a_matmul(const Node& node) {
  const auto* view = node.as<kind::View>();
  if (view == nullptr) return false;
  const Node& whole = *node.operands[0];
  const Node& product = *under_reshape(node.operands[0]);
  return has_matmul_kernel(product) && !operand_at(product, "b_scales") &&
         !config_of<MatmulConfig>(product)->prologue && node.shape.size() == whole.shape.size() &&
         whole.shape.back() == product.shape.back() && keeps_rows(view->axes, whole.shape) &&
         2 * node.size() == whole.size() && 2 * node.shape.back() == whole.shape.back() &&
         view->axes.back().axis == std::ssize(node.shape) - 1 && view->axes.back().step > 0;
}

NodePtr matmul_of_half(const Node& half, const Gpu& gpu) {
  const Node& product = *under_reshape(half.operands[0]);
  const AxisSource& columns = half.as<kind::View>()->axes.back();
  Shape shape = product.shape;
  shape.back() = half.shape.back();
  MatmulOperands operands = MatmulOperands::of(product);
  NodePtr& b = operands.values[1];
  b = slice(b, static_cast<int>(b->shape.size()) - 1, columns.start, shape.back(), columns.step);
  const MatmulConfig& config = *config_of<MatmulConfig>(product);
  return reshape(matmul_node(config, product.dtype, shape, operands, gpu), half.shape);
}

/// The wide sums of the splits of k are added in a fixed order, by the kernel that follows.
NodePtr split_k(const Node& product, int splits, const Gpu& gpu) {
  Shape shape = product.shape;
  shape.insert(shape.begin(), splits);
  MatmulConfig config = *config_of<MatmulConfig>(product);
  config.splits = splits;
  const Expr total = sum(Expr(matmul_node(config, compute_type(product.dtype), shape,
                                          MatmulOperands::of(product), gpu)),
                         0);
  return make_node(kind::Map{Op::convert}, product.dtype, product.shape, {total.node()});
}

/// A matrix by a vector needs no tensor cores. As a sum, it reads rows of any length where they
/// lie.
bool is_better_summed(const Node& product, const Gpu& gpu) {
  const MatmulShape shape(product);
  return std::min(shape.m, shape.n) == 1 && !shape.may_use_cublas(gpu) && !shape.implicit &&
         shape.prologue == nullptr && product.operands.size() == 2 &&
         is_narrow_float(product.dtype) &&
         !MatmulOperands::of(product).are_quantized(product.dtype);
}

/// `f(permuted(x), y)` as `permuted(f(x, unpermuted(y)))`.
NodePtr under_permutation(const Node& map, const Node& permuted) {
  const Shape& shape = permuted.operands[0]->shape;
  const AxisMap& axes = permuted.as<kind::View>()->axes;
  AxisMap inverse(map.shape.size());
  for (int axis = 0; axis < std::ssize(axes); ++axis) {
    if (axes[axis].axis >= 0) inverse[axes[axis].axis] = {.step = 1, .axis = axis};
  }
  Nodes operands = map.operands;
  for (NodePtr& operand : operands) operand = view(operand, shape, inverse);
  return view(make_node(map.kind, map.dtype, shape, operands), map.shape, axes);
}

/// Whether the node is a reshape of a permuted implicit product, as a grouped convolution's result
/// is.
bool merges_groups(const Node& node, const Epilogues& epilogues) {
  return node.is<kind::Reshape>() && epilogues.permutes_one(*node.operands[0]) &&
         is_implicit(*epilogues.kernel_of(node.operands[0]->operands[0]));
}

/// A map of a permuted product as the permutation of a map; or null.
NodePtr moved_to_product(const Node& map, const Epilogues& epilogues) {
  const auto merged = std::ranges::find_if(
      map.operands, [&](const NodePtr& operand) { return merges_groups(*operand, epilogues); });
  if (merged != map.operands.end()) {
    Node split{map.kind, map.dtype, (*merged)->operands[0]->shape, map.operands};
    for (NodePtr& operand : split.operands) operand = reshape(operand, split.shape);
    const NodePtr moved = moved_to_product(split, epilogues);
    return moved ? reshape(moved, map.shape) : nullptr;
  }
  const auto permuted = std::ranges::find_if(
      map.operands, [&](const NodePtr& operand) { return epilogues.permutes_one(*operand); });
  if (permuted == map.operands.end()) return nullptr;
  // A convolution's permutation is not the user's, and should not keep a residual out.
  const bool convolves = is_implicit(*epilogues.kernel_of((*permuted)->operands[0]));
  const auto in_step = [&](const NodePtr& operand) {
    return !epilogues.depends_on_one(operand) || operand->kind == (*permuted)->kind ||
           (convolves && view_source(operand.get())->size() == map.size());
  };
  return std::ranges::all_of(map.operands, in_step) ? under_permutation(map, **permuted) : nullptr;
}

/// A reduction over the pixels of a channels-first convolution, as one of the product itself; or
/// null.
NodePtr reduced_before_permuting(const Node& reduce, const Epilogues& epilogues) {
  const Node& permuted = *under_reshape(reduce.operands[0]);
  const Reduction how = reduce.as<kind::Reduce>()->reduction;
  if (!epilogues.permutes_one(permuted) || how == Reduction::argmax || how == Reduction::argmin)
    return nullptr;
  const NodePtr& source = permuted.operands[0];
  const int channels = permuted.as<kind::View>()->axes.back().axis;
  const Node& product = *epilogues.kernel_of(source);
  if (!is_implicit(product) || source->shape.back() != product.shape.back()) return nullptr;
  Broadcast over_pixels;
  for (int axis = 0; axis < std::ssize(permuted.shape); ++axis)
    over_pixels.push_back({permuted.shape[axis], axis != channels});
  if (reduce_pattern(reduce) != pattern_of(over_pixels)) return nullptr;
  Shape shape(source->shape.size(), 1);
  shape.back() = reduce.size();
  return reshape(make_node(reduce.kind, reduce.dtype, shape, {source}), reduce.shape);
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
  if (const Node* product = epilogues.kernel_of(source)) {
    const bool along_rows =
        product->shape.back() > 1 && product->shape.back() == source->shape.back();
    return along_rows ? picked_by_sum(Expr(source), indices, out_of_range) : nullptr;
  }
  // An ignored index gives zero, not f of zero.
  if (!source->is<kind::Map>() || out_of_range == OutOfRange::ignore || depth == max_pick_depth ||
      std::ranges::all_of(source->operands, same_along_rows)) {
    return nullptr;
  }
  Nodes operands = source->operands;
  for (NodePtr& operand : operands) {
    operand = same_along_rows(operand)
                  ? slice(operand, static_cast<int>(operand->shape.size()) - 1, 0, 1)
                  : picked(operand, indices, out_of_range, epilogues, depth + 1);
    if (!operand) return nullptr;
  }
  return make_node(source->kind, source->dtype, operands[0]->shape, operands);
}

}  // namespace

NodePtr as_sum(const Node& product) {
  const Expr a = widened(astype(Expr(product.operands[0]), product.dtype));
  const Expr b = widened(astype(Expr(product.operands[1]), product.dtype));
  const Expr total = product.shape.back() == 1 ? sum(a * b.mT(), -1, true)
                     : rows_in(a) == 1         ? sum(a.mT() * b, -2, true)
                                               : sum(expand_dims(a, -1) * expand_dims(b, -3), -2);
  return converted(total, product.dtype).node();
}

Nodes rewrite_for_epilogues(const Nodes& outputs, const Signature&, const Gpu& gpu) {
  const Nodes order = topological_order(outputs);
  if (std::ranges::none_of(order, [](const NodePtr& node) { return has_matmul_kernel(*node); }))
    return outputs;

  NodeSet has_epilogue;  // products that some arithmetic reads
  NodeSet needed_whole;
  const auto need = [&](const NodePtr& node) {
    if (has_matmul_kernel(*under_reshape(node))) needed_whole.insert(under_reshape(node));
  };
  std::ranges::for_each(outputs, need);
  for (const NodePtr& node : order) {
    if (node->is<kind::Reshape>() || halves_a_matmul(*node)) continue;
    for (const NodePtr& operand : node->operands) {
      need(operand);
      const Node* source = view_source(operand.get());
      if (node->is<kind::Map>() && has_matmul_kernel(*source)) has_epilogue.insert(source);
    }
  }

  Epilogues epilogues;
  const auto rule = [&](const Node& old, const NodePtr& node) {
    if (has_matmul_kernel(old) && is_better_summed(old, gpu)) return as_sum(*node);
    if (has_matmul_kernel(old) &&
        (has_epilogue.contains(&old) || !MatmulShape(old).may_use_cublas(gpu) ||
         MatmulOperands::of(old).are_quantized(old.dtype))) {
      const int splits = choose_splits(MatmulShape(old), gpu);
      if (splits > 1 && node->shape.size() < max_rank) return split_k(*node, splits, gpu);
    } else if (halves_a_matmul(*node)) {
      if (!needed_whole.contains(under_reshape(old.operands[0]))) return matmul_of_half(*node, gpu);
    } else if (node->is<kind::Map>()) {
      if (NodePtr moved = moved_to_product(*node, epilogues)) return moved;
    } else if (node->is<kind::Reduce>()) {
      if (NodePtr moved = reduced_before_permuting(*node, epilogues)) return moved;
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
    if (result != node && !result->operands.empty()) {
      const Node& below = *result->operands[0];
      if (node->is<kind::Map>() && result->is<kind::Reshape>() && is_permutation(below))
        epilogues.add(*below.operands[0]);
      epilogues.add(below);
    }
    epilogues.add(*result);
    return result;
  });
}

}  // namespace warpfuse
