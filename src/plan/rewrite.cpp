#include "plan/rewrite.hpp"

#include <algorithm>
#include <array>
#include <ranges>
#include <unordered_set>

#include "graph/broadcasts.hpp"
#include "graph/commuting.hpp"
#include "graph/kernel.hpp"
#include "graph/pads.hpp"
#include "graph/rounding.hpp"
#include "math/promotion.hpp"
#include "step/layout.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

/// Nodes are alike if they do the same to the same operands. Equal constants count as the same
/// operand but are not merged, or a kernel's source would depend on which of them are equal.
struct Alike {
  static bool same_but_operands(const Node& a, const Node& b) {
    return a.kind == b.kind && a.dtype == b.dtype && a.shape == b.shape;
  }
  bool operator()(const NodePtr& a, const NodePtr& b) const {
    return same_but_operands(*a, *b) &&
           std::ranges::equal(a->operands, b->operands, [](const NodePtr& x, const NodePtr& y) {
             return x == y || (x->is<kind::Constant>() && same_but_operands(*x, *y));
           });
  }
  std::size_t operator()(const NodePtr& node) const {
    std::size_t hash = node->kind.index();
    const auto mix = [&]<class T>(const T& part) { hash = hash * 1000003 + std::hash<T>{}(part); };
    mix(node->size());
    for (const NodePtr& operand : node->operands) {
      const auto* constant = operand->as<kind::Constant>();
      constant != nullptr ? mix(constant->value) : mix(operand);
    }
    if (const auto* input = node->as<kind::Input>()) mix(input->index);
    if (const auto* scalar = node->as<kind::Scalar>()) mix(scalar->index);
    if (const auto* stage = node->as<kind::Materialize>()) mix(stage->serial);
    if (const auto* view = node->as<kind::View>()) {
      for (const AxisSource& axis : view->axes) mix(axis.start);
    }
    return hash;
  }
};

NodePtr under_reshapes(const NodePtr& node) {
  return node->is<kind::Reshape>() ? under_reshapes(node->operands[0]) : node;
}

bool is_reduce(const Node& node, Reduction how) { return node.kind == Kind(kind::Reduce{how}); }

/// `sum(exp(x - max(x)))` needs no pass of its own for the maximum.
NodePtr find_sum_exp(const NodePtr& sum, const Node& old, const NodeSet& rounded) {
  if (!is_reduce(*sum, Reduction::sum) || !is_map(*sum->operands[0], Op::exp)) return sum;
  const Node* terms = old.operands[0].get();  // if they are rounded, the sum must be of those
  if (rounded.contains(terms) || rounded.contains(terms->operands[0].get())) return sum;
  const Node& gap = *sum->operands[0]->operands[0];
  if (!is_map(gap, Op::subtract) || !gap.operands[1]->is<kind::View>()) return sum;
  const Node& peak = *under_reshapes(gap.operands[1]->operands[0]);
  if (!is_reduce(peak, Reduction::max) || peak.operands[0] != gap.operands[0] ||
      peak.shape != sum->shape || broadcast_pattern(*gap.operands[1]) != reduce_pattern(peak)) {
    return sum;
  }
  return make_node(kind::Reduce{Reduction::sum_exp}, sum->dtype, sum->shape, peak.operands);
}

/// The reductions over at most this many elements that feed a longer one.
constexpr int max_unrolled = 8;
NodeSet short_reductions(const Nodes& order) {
  NodeSet feeding;
  NodeSet found;
  for (const NodePtr& node : order | std::views::reverse) {
    const bool reduces = node->is<kind::Reduce>();
    const bool is_long = reduces && node->operands[0]->size() > max_unrolled * node->size();
    if (!is_long && (!feeding.contains(node.get()) || starts_group(*node))) continue;
    if (reduces && !is_long) found.insert(node.get());
    for (const NodePtr& operand : node->operands) feeding.insert(operand.get());
  }
  return found;
}

/// A reduction over one axis as a map of its slices, which fuses into a reduction over other axes:
/// all the distances between points in space are then never stored.
NodePtr unrolled(const NodePtr& node) {
  const std::optional<Op> step = joining_op(node->as<kind::Reduce>()->reduction);
  const Expr x(node->operands[0]);
  const auto axis = std::ranges::mismatch(x.shape(), node->shape).in1 - x.shape().begin();
  if (!step || node->dtype == bool_ || x.shape()[axis] * node->size() != x.size()) {
    return node;
  }
  NodePtr total;
  for (const Expr& slice : unstack(x, static_cast<int>(axis))) {
    const NodePtr term = reshape(slice, node->shape).node();
    total = total ? make_node(kind::Map{*step}, node->dtype, node->shape, {total, term}) : term;
  }
  return total;
}

/// A smaller stack costs little to hold, and has fewer nodes than a chain.
constexpr std::int64_t least_unstacked = 1 << 22;

/// The slabs of a stack, under whatever changes only their type. None unless each has `size`.
Nodes stacked_slabs(const NodePtr& node, int axis, std::int64_t size) {
  if (node->size() == size) return {node};
  Nodes slabs;
  if (is_conversion(*node)) {
    for (const NodePtr& slab : stacked_slabs(node->operands[0], axis, size))
      slabs.push_back(make_node(node->kind, node->dtype, slab->shape, {slab}));
  } else if (node->kind == Kind(kind::Concat{axis})) {
    for (const NodePtr& part : node->operands) {
      const Nodes its = stacked_slabs(part, axis, size);
      if (its.empty()) return {};
      slabs.insert(slabs.end(), its.begin(), its.end());
    }
  }
  return slabs;
}

/// `sum(stack(terms))` as `terms[0] + terms[1] + ...`, which needs no stack.
NodePtr unstacked(const NodePtr& node) {
  const std::optional<Op> step = joining_op(node->as<kind::Reduce>()->reduction);
  const NodePtr& x = node->operands[0];
  if (!step || node->dtype == bool_ || x->size() < least_unstacked || x->size() == node->size())
    return node;
  const auto axis = std::ranges::mismatch(x->shape, node->shape).in1 - x->shape.begin();
  if (x->shape[axis] * node->size() != x->size()) return node;
  const DType wide = compute_type(node->dtype);
  NodePtr total;
  for (const NodePtr& slab : stacked_slabs(x, static_cast<int>(axis), node->size())) {
    const NodePtr term = converted(Expr(slab), wide).node();
    total = total ? make_node(kind::Map{*step}, wide, node->shape, {total, term}) : term;
  }
  return total ? converted(Expr(total), node->dtype).node() : node;
}

/// The argument, if the node only widens it and narrows it again, as gradients do to a cotangent.
NodePtr before_round_trip(const Node& node) {
  if (!is_conversion(node) || !is_narrow_float(node.dtype)) return nullptr;
  const Node& wide = *node.operands[0];
  if (!is_conversion(wide) || wide.dtype != float32) return nullptr;
  const NodePtr& x = wide.operands[0];
  return x->dtype == node.dtype && view_source(x.get())->is<kind::Input>() ? x : nullptr;
}

}  // namespace

Nodes normalize(const Nodes& outputs, const Signature&, const Gpu&) {
  return with_operands_in_order(
      transform(outputs, topological_order(outputs), [](const Node&, const NodePtr& node) {
        return node->is<kind::Reduce>() ? unstacked(node) : node;
      }));
}

Nodes simplify(const Nodes& outputs, const Signature& signature, const Gpu&) {
  const Nodes order = topological_order(outputs);
  const Nodes draws = draws_in(order);
  const Expr first_draw(make_node(kind::Draw{.count = std::ssize(draws)}, int64, {}));

  // A result that gets rounded cannot stand in for an equal one that does not.
  NodeSet results;
  for (const NodePtr& output : outputs) results.insert(output.get());
  const NodeSet rounded = rounded_nodes(order, std::move(results));
  const NodeSet to_unroll = short_reductions(order);
  std::array<std::unordered_set<NodePtr, Alike, Alike>, 2> seen;
  seen[0].reserve(order.size());

  auto merged = transform(outputs, order, [&](const Node& old, const NodePtr& node) {
    if (node->is<kind::Constant>()) return node;
    if (node->is<kind::Draw>())
      return (first_draw + (std::ranges::find(draws, node) - draws.begin())).node();
    if (node->is<kind::Loop>()) return with_fewer_operands(*node);
    if (NodePtr argument = before_round_trip(*node)) return argument;
    if (to_unroll.contains(&old)) return unrolled(node);
    const bool rounds = rounded.contains(&old) && !old.is<kind::Input, kind::View, kind::Reshape>();
    return *seen[rounds ? 1 : 0].insert(find_pad(find_sum_exp(node, old, rounded))).first;
  });
  if (std::ranges::none_of(order, &Node::is<kind::Scatter>)) return merged;
  return transform(merged, topological_order(merged), [&](const Node&, const NodePtr& node) {
    return node->is<kind::Scatter>() ? settle_scatter(node, signature.deterministic) : node;
  });
}

}  // namespace warpfuse
