#include "math/batching.hpp"

#include <algorithm>

#include "graph/views.hpp"
#include "math/products.hpp"

namespace warpfuse {
namespace {

AxisMap behind_first_axis(AxisMap axes, bool source_has_it) {
  for (AxisSource& from : axes) {
    if (from.axis >= 0) ++from.axis;
  }
  if (source_has_it) axes.insert(axes.begin(), {.step = 1, .axis = 0});
  return axes;
}

/// `operands` are stacks, or else the node's own.
NodePtr batched(const Node& node, Nodes operands, std::int64_t count) {
  if (std::ssize(node.shape) >= max_rank) return nullptr;
  const Shape shape = stacked(node.shape, count);
  if (node.is<kind::Reshape>()) return reshape(operands[0], shape);
  if (const auto* how = node.as<kind::View>())
    return view(operands[0], shape, behind_first_axis(how->axes, true));
  if (const auto* how = node.as<kind::Matmul>(); how != nullptr && operands.size() == 2)
    return Product{*how, node.dtype, {Expr(operands[0])}, {Expr(operands[1])}}.result().node();

  Kind kind = node.kind;
  std::size_t first_spread = 0;
  if (auto* gather = std::get_if<kind::Gather>(&kind)) {
    gather->axes =
        without_unit_axes(behind_first_axis(gather->axes, operands[0] != node.operands[0]), shape);
    first_spread = 1;
  } else if (auto* concat = std::get_if<kind::Concat>(&kind)) {
    ++concat->axis;
  } else if (!node.is<kind::Map, kind::Reduce>()) {
    return nullptr;
  }
  for (std::size_t i = first_spread; i < operands.size(); ++i) {
    if (std::ssize(node.operands[i]->shape) >= max_rank) return nullptr;
    operands[i] = broadcast(operands[i], stacked(node.operands[i]->shape, count));
  }
  return make_node(std::move(kind), node.dtype, shape, std::move(operands));
}

}  // namespace

void add_stacks(const Nodes& order, std::int64_t count, Replacements& stacks) {
  for (const NodePtr& node : order) {
    Nodes operands = node->operands;
    for (NodePtr& operand : operands) {
      if (const auto found = stacks.find(operand.get()); found != stacks.end())
        operand = found->second;
    }
    if (stacks.contains(node.get()) || operands == node->operands) continue;
    const OriginScope scope(node->origin);
    const bool has_all = std::ranges::count(operands, nullptr) == 0;
    stacks[node.get()] = has_all ? batched(*node, std::move(operands), count) : nullptr;
  }
}

}  // namespace warpfuse
