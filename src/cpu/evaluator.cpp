#include "cpu/evaluator.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <unordered_map>

#include "cpu/operations.hpp"
#include "device/transport.hpp"
#include "dist/history.hpp"
#include "gradient/attention_definition.hpp"
#include "gradient/composite.hpp"
#include "graph/rounding.hpp"
#include "graph/transform.hpp"
#include "process/interruption.hpp"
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

Array borrowed(const HostArray& array, const Spec& spec) {
  return {spec.dtype, spec.shape, array.strides, static_cast<std::byte*>(array.data)};
}

struct Call {
  Operands inputs;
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
          [&](kind::Input input) { return call.inputs[input.index]; },
          [&](kind::Scalar scalar) { return filled(dtype, shape, call.scalars[scalar.index]); },
          [&](kind::Constant constant) { return filled(dtype, shape, constant.value); },
          [&](kind::Iota) { return iota(shape); },
          [&](kind::Draw) { return filled(dtype, shape, std::atomic_ref(call.random_state)++); },
          [&](kind::Map how) { return fresh(map, how.op, x); },
          [&](const kind::View& view) { return x[0].view(shape, view.axes); },
          [&](kind::Materialize) { return x[0]; },
          [&](kind::Result result) { return x[result.index]; },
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

std::vector<Array> compute_opaque(const Node& node, Operands x, const Call& call);

/// A graph that is ready to run any number of times.
class Evaluator {
 public:
  explicit Evaluator(const Graph& graph)
      : outputs_(expand_attention(without_marks(expand_composites(graph.outputs)),
                                  [](const Node& node) { return results_by_definition(node); })),
        order_(running_order(outputs_)) {
    NodeSet stored;
    for (const NodePtr& output : outputs_) {
      stored.insert(output.get());
      ++unset_[output.get()].uses;
    }
    for (const NodePtr& node : order_) {
      for (const NodePtr& operand : node->operands) ++unset_[operand.get()].uses;
    }
    rounded_ = rounded_nodes(order_, std::move(stored));
  }

  std::vector<Array> run(const Call& call) const {
    auto values = unset_;
    const auto take = [&](const Nodes& nodes) {
      std::vector<Array> arrays;
      for (const NodePtr& node : nodes) {
        Value& value = values[node.get()];
        const bool is_last = --value.uses == 0;
        std::ranges::copy(value.arrays, std::back_inserter(arrays));
        if (is_last) value.arrays.clear();
      }
      return arrays;
    };
    for (const NodePtr& node : order_) {
      const std::vector<Array> operands = take(node->operands);
      // Holding a narrow float in its own type is what rounds it.
      const DType held = rounded_.contains(node.get()) ? node->dtype : compute_type(node->dtype);
      values[node.get()].arrays = is_opaque(*node)
                                      ? compute_opaque(*node, operands, call)
                                      : std::vector{compute(*node, held, operands, call)};
    }
    return take(outputs_);
  }

 private:
  struct Value {
    std::vector<Array> arrays;  // one, but for an opaque node
    int uses = 0;               // still to come
  };

  Nodes outputs_;
  Nodes order_;
  std::unordered_map<const Node*, Value> unset_;
  NodeSet rounded_;
};

std::vector<Array> run_loop(const Node& node, Operands x, const Call& call) {
  const auto& [step, count, states, reverse, serial, stops] = *node.as<kind::Loop>();
  const Evaluator evaluator(*step);
  std::vector<Array> inputs(x.begin(), x.end()), results;
  for (const auto& [shape, dtype] : result_specs(node)) {
    results.push_back(Array::allocate(dtype, shape));
    if (stops)
      std::fill_n(results.back().data, results.back().size() * itemsize(dtype), std::byte{});
  }
  const auto value_of = [](const Array& x) {
    const Array wide = dense(x, int64);
    std::int64_t value = 0;
    std::memcpy(&value, wide.data, sizeof(value));
    return value;
  };
  for (std::int64_t taken = 0; stops ? value_of(inputs[0]) != 0 : taken < count; ++taken) {
    check_interruption();
    const std::vector<Array> next = evaluator.run({inputs, call.scalars, call.random_state});
    for (std::size_t i = states; i < next.size(); ++i) {
      AxisMap row = identity_axes(next[i].shape.size());
      row.insert(row.begin(), {.start = count > 1 ? value_of(inputs[states - 1]) : 0});
      copy(next[i], results[i].view(next[i].shape, row));
    }
    for (int i = 0; i < states; ++i) inputs[i] = dense(next[i], results[i].dtype);
  }
  std::ranges::copy_n(inputs.begin(), states, results.begin());
  return results;
}

void exchange(const kind::Collective& how, const Array& x, const Array& result) {
  const Array sent = dense(x, result.dtype);
  const auto transport = how.ranks->transport(nullptr);
  transport->compare(dist::describe(how, {x.shape, sent.dtype}), true, nullptr);
  const int bytes = itemsize(sent.dtype);
  transport->start({how.exchange, how.by, sent.dtype, sent.data, sent.size() * bytes, result.data,
                    result.size() * bytes},
                   nullptr);
  transport->join(nullptr);
}

std::vector<Array> compute_opaque(const Node& node, Operands x, const Call& call) {
  if (node.is<kind::Loop>()) return run_loop(node, x, call);
  const auto [shape, dtype] = result_specs(node)[0];
  const Array result = Array::allocate(dtype, shape);
  if (const auto* how = node.as<kind::Scan>()) {
    scan(how->reduction, x[0], result);
  } else if (const auto* collective = node.as<kind::Collective>()) {
    exchange(*collective, x[0], result);
  } else {
    argsort(node.as<kind::Argsort>()->descending, x[0], result);
  }
  return {result};
}

}  // namespace

void evaluate(const Graph& graph, std::span<const HostArray> inputs,
              std::span<const HostArray> outputs, std::span<const double> scalars,
              std::int64_t& random_state) {
  std::vector<Array> given;
  for (const HostArray& input : inputs)
    given.push_back(borrowed(input, graph.inputs[given.size()]));
  for (const dist::Partner& partner : graph.partners) {
    partner.ranks->transport(nullptr)->compare(dist::describe_call(partner), true, nullptr);
  }
  std::vector<Array> results = Evaluator(graph).run({given, scalars, random_state});

  // A result that still lies in an input's memory could be overwritten before it is read.
  for (Array& result : results) {
    if (result.owner) continue;
    const Array original = std::exchange(result, Array::allocate(result.dtype, result.shape));
    copy(original, result);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Node& node = *graph.outputs[i];
    copy(results[i], borrowed(outputs[i], {node.shape, node.dtype}));
  }
}

}  // namespace warpfuse::cpu
