#include "graph/plain.hpp"

#include <mutex>
#include <unordered_map>

#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "process/lifetime.hpp"

namespace warpfuse {
namespace {

Mutex wide_mutex;  // threads may share a graph

/// `Node::wide`, which `made` replaces if it is given.
NodePtr remembered(const Node& node, const NodePtr& made = nullptr) {
  const std::scoped_lock lock(wide_mutex);
  if (made) node.wide = made;
  return node.wide.lock();
}

NodePtr to_float64(const NodePtr& x) {
  return x->dtype == float64 ? x : make_node(kind::Map{Op::convert}, float64, x->shape, {x});
}

/// The value `wide`, whose gradient goes to `narrow`.
NodePtr standing_for(const NodePtr& narrow, const NodePtr& wide) {
  return make_node(kind::Map{Op::alias}, float64, wide->shape, {wide, to_float64(narrow)});
}

/// The loop, with its plain states and operands in float64.
NodePtr wide_loop(const Node& node) {
  if (NodePtr known = remembered(node)) return known;
  kind::Loop loop = *node.as<kind::Loop>();
  Graph step = *loop.step;
  Nodes operands, inputs;
  for (const NodePtr& operand : node.operands) {
    const auto index = static_cast<int>(operands.size());
    operands.push_back(is_plain(*operand) ? in_float64(operand) : operand);
    step.inputs[index].dtype = operands.back()->dtype;
    const NodePtr input = make_node(kind::Input{index}, operands.back()->dtype, operand->shape);
    inputs.push_back(input->dtype == operand->dtype ? input
                                                    : plain_float(input, operand->typing).node());
  }
  step.outputs = applied(*loop.step, inputs);
  for (int i = 0; NodePtr& output : step.outputs) {
    if (i >= loop.states || operands[i]->dtype != float32) output = in_float64(output);
    ++i;
  }
  loop.step = std::make_shared<Graph>(std::move(step));
  return remembered(node, make_node(loop, node.dtype, node.shape, std::move(operands)));
}

/// `operands` are the node's own, wide already where they are plain.
NodePtr wide_node(const NodePtr& node, Nodes operands) {
  const DType dtype = node->dtype == float32 && !is_opaque(*node) ? float64 : node->dtype;
  if (const auto* number = node->as<kind::Constant>()) {
    return dtype == float64 ? constant(number->digits, float64, node->shape) : node;
  }
  if (const auto* result = node->as<kind::Result>()) {
    const Node& source = *node->operands[0];
    if (source.is<kind::Custom>())
      return standing_for(node, in_float64(source.operands[result->index]));
    const NodePtr opaque = source.is<kind::Loop>() ? wide_loop(source) : operands[0];
    const DType made = result_specs(*opaque)[result->index].dtype;
    const NodePtr value = result_of(opaque, result->index, made, node->shape);
    return dtype == float64 ? to_float64(value) : value;
  }
  const auto* map = node->as<kind::Map>();
  if (map != nullptr && map->typing) return to_float64(operands[0]);
  if (is_map(*node, Op::alias) && dtype == float64) return standing_for(node, operands[0]);
  const NodePtr wide = make_node(node->kind, dtype, node->shape, std::move(operands));
  return serial_of(*wide) < 0 ? wide : with_serial(*wide, next_serial());
}

}  // namespace

Expr limited(const Expr& x, Typing most) {
  const NodePtr node = x.node();
  if (node->dtype != float32 || node->typing <= most) return Expr(node);
  if (const auto* number = node->as<kind::Constant>()) {
    return Expr(plain_constant(number->digits, most, node->shape));
  }
  return Expr(make_node(kind::Map{Op::alias, most}, float32, node->shape, {node}));
}

NodePtr plain_constant(double value, Typing typing, Shape shape) {
  const double rounded = static_cast<float>(value);
  return make_node(kind::Constant{rounded, typing, value}, float32, std::move(shape));
}

Expr plain_float(const NodePtr& source, Typing typing) {
  return Expr(make_node(kind::Map{Op::convert, typing}, float32, source->shape, {source}));
}

NodePtr in_float64(const NodePtr& node) {
  if (!is_plain(*node)) return node->dtype == float32 ? to_float64(node) : node;
  std::unordered_map<const Node*, NodePtr> images;
  const auto is_done = [&](const Node& each) {
    return !is_plain(each) || (images[&each] = remembered(each)) != nullptr;
  };
  for (const NodePtr& each : topological_order({node}, is_done)) {
    if (!is_plain(*each) || images[each.get()]) continue;
    Nodes operands = each->operands;
    for (NodePtr& operand : operands) {
      if (is_plain(*operand)) operand = images[operand.get()];
    }
    images[each.get()] = remembered(*each, wide_node(each, std::move(operands)));
  }
  return images[node.get()];
}

NodePtr without_typing(const NodePtr& node) {
  if (!is_plain(*node)) return node;
  Kind kind = node->kind;
  std::visit(
      [](auto& how) {
        if constexpr (requires { how.typing; }) how.typing = {};
      },
      kind);
  return make_node(kind, node->dtype, node->shape, node->operands);
}

}  // namespace warpfuse
