#include "cpu/evaluator.hpp"

#include <atomic>
#include <numeric>
#include <unordered_map>

#include "cpu/operations.hpp"
#include "graph/order.hpp"
#include "graph/rounding.hpp"
#include "nn/attention_definition.hpp"
#include "support.hpp"

namespace warpfuse::cpu {
namespace {

/// One value at every position, held once.
Array filled(DType dtype, const Shape& shape, Number value) {
  const Array element = Array::allocate(dtype, {});
  std::visit([&](auto number) { element.write(0, 1, &number); }, value);
  return element.view(shape, {});
}

Array iota(const Shape& shape) {
  Array result = Array::allocate(int64, shape);
  auto* positions = reinterpret_cast<std::int64_t*>(result.data);
  std::iota(positions, positions + result.size(), std::int64_t{0});
  return result;
}

Array reshaped(const Array& x, const Shape& shape) {
  Array result = dense(x, x.dtype);
  result.shape = shape;
  result.strides = row_major_strides(shape);
  return result;
}

Array borrowed(const HostArray& array, const Node& node) {
  return {node.dtype, node.shape, array.strides, static_cast<std::byte*>(array.data)};
}

struct Call {
  std::span<const HostArray> inputs;
  std::span<const double> scalars;
  std::int64_t& random_state;
};

/// The node's value, held as `dtype` unless it is a view.
Array compute(const Node& node, DType dtype, Operands x, const Call& call) {
  const Shape& shape = node.shape;
  const auto fresh = [&](const auto& fill, const auto&... arguments) {
    Array result = Array::allocate(dtype, shape);
    fill(arguments..., result);
    return result;
  };
  return std::visit(
      Overloaded{
          [&](kind::Input input) { return borrowed(call.inputs[input.index], node); },
          [&](kind::Scalar scalar) { return filled(dtype, shape, call.scalars[scalar.index]); },
          [&](kind::Constant constant) { return filled(dtype, shape, constant.value); },
          [&](kind::Iota) { return iota(shape); },
          [&](kind::Draw) { return filled(dtype, shape, std::atomic_ref(call.random_state)++); },
          [&](kind::Map how) { return fresh(map, how.op, x); },
          [&](const kind::View& view) { return x[0].view(shape, view.axes); },
          [&](kind::Stage) { return x[0]; },
          [&](kind::Reshape) { return reshaped(x[0], shape); },
          [&](kind::Concat how) { return fresh(concat, how.axis, x); },
          [&](const kind::Gather& how) { return fresh(gather, how, x); },
          [&](const kind::Scatter& how) { return fresh(scatter, how, x); },
          [&](kind::Reduce how) { return fresh(reduce, how.reduction, x[0]); },
          [&](const kind::Matmul& how) { return fresh(matmul, how, x); },
          [&](const auto&) -> Array { fail("internal error: {} was not expanded", name(node)); },
      },
      node.kind);
}

}  // namespace

void evaluate(const Graph& graph, std::span<const HostArray> inputs,
              std::span<const HostArray> outputs, std::span<const double> scalars,
              std::int64_t& random_state) {
  const std::vector<NodePtr> results =
      expand_attention(graph.outputs, [](const Node& node) { return results_by_definition(node); });
  const std::vector<NodePtr> order = running_order(results);
  struct Value {
    Array array;
    int uses = 0;  // still to come
  };
  std::unordered_map<const Node*, Value> values;
  NodeSet stored;
  for (const NodePtr& output : results) {
    stored.insert(output.get());
    ++values[output.get()].uses;
  }
  for (const NodePtr& node : order) {
    for (const NodePtr& operand : node->operands) ++values[operand.get()].uses;
  }
  const NodeSet rounded = rounded_nodes(order, std::move(stored));

  for (const NodePtr& node : order) {
    std::vector<Array> operands;
    for (const NodePtr& operand : node->operands) {
      Value& value = values[operand.get()];
      operands.push_back(--value.uses == 0 ? std::move(value.array) : value.array);
    }
    // Holding a narrow float in its own type is what rounds it.
    const DType held = rounded.contains(node.get()) ? node->dtype : compute_type(node->dtype);
    values[node.get()].array = compute(*node, held, operands, {inputs, scalars, random_state});
  }

  // A result that still lies in an input's memory could be overwritten before it is read.
  for (const NodePtr& output : results) {
    Array& result = values[output.get()].array;
    if (result.owner) continue;
    const Array original = std::exchange(result, Array::allocate(result.dtype, result.shape));
    copy(original, result);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Node& node = *results[i];
    copy(values[&node].array, borrowed(outputs[i], node));
  }
}

}  // namespace warpfuse::cpu
