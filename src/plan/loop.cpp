#include "plan/loop.hpp"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "gradient/reverse.hpp"
#include "graph/subgraph.hpp"
#include "graph/views.hpp"
#include "plan/cone.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

constexpr std::int64_t max_time_steps = 8;  // in one pass

NodeSet cheaper_than_reading(const std::vector<NodePtr>& operands) {
  NodeSet cheap;
  std::unordered_map<const Node*, std::int64_t> reads;  // the elements of the largest array
  for (const NodePtr& node : topological_order(operands)) {
    std::int64_t most = 0;
    for (const NodePtr& operand : node->operands) most = std::max(most, reads[operand.get()]);
    const bool spreads = node->is<kind::Map, kind::Concat>() && most < node->size() &&
                         (node->size() == 1 || own_work(*node) <= load_work);
    if (spreads ||
        node->is<kind::Constant, kind::Scalar, kind::Iota, kind::View, kind::Reshape>()) {
      cheap.insert(node.get());
    }
    reads[node.get()] = cheap.contains(node.get()) ? most : node->size();
  }
  return cheap;
}

/// The step, with the arrays of records as more inputs, each of which it updates in place.
Graph recording(const kind::Loop& loop) {
  Graph graph = *loop.step;
  for (NodePtr& record : std::span(graph.outputs).subspan(loop.states)) {
    Shape shape = record->shape;
    shape.insert(shape.begin(), loop.count);
    const kind::Input next{static_cast<int>(graph.inputs.size())};
    graph.inputs.push_back({shape, record->dtype});
    const Expr number(make_node(kind::Input{loop.states - 1}, int64, {}));
    record = Expr(make_node(next, record->dtype, shape)).at(number).set(Expr(record)).node();
  }
  return graph;
}

Plan plan_pass(const Graph& graph, int states, std::int64_t time_steps, const OuterPlan& outer) {
  Signature signature = row_major_signature(graph);
  signature.deterministic = outer.deterministic;
  if (graph.outputs.size() == 1) signature.time_steps = static_cast<int>(time_steps);
  const auto first_record = static_cast<int>(graph.inputs.size() - graph.outputs.size());
  for (int i = states; i < std::ssize(graph.outputs); ++i) {
    signature.overlaps.push_back({i, first_record + i, true});
  }
  return make_plan(graph, signature, outer.gpu);
}

/// Which buffer holds each of the step's inputs, pass by pass. The first buffers are the loop's
/// operands, which are never written. A state that only takes over another's value, as the earlier
/// of two time levels does, takes over its buffer. So the same buffers soon come round again.
class Rotation {
 public:
  using Homes = std::vector<int>;

  Rotation(const kind::Loop& loop, std::int64_t passes) : owners_(loop.step->inputs.size(), -1) {
    std::ranges::generate(homes_.emplace_back(owners_.size()), [i = 0]() mutable { return i++; });
    for (start_ = passes; std::ssize(homes_) <= passes;) {
      Homes next = homes_.back();
      for (int i = 0; i < loop.states; ++i) {
        const auto* same = loop.step->outputs[i]->as<kind::Input>();
        next[i] = same != nullptr ? homes_.back()[same->index] : spare(i, homes_.back());
      }
      if (const auto seen = std::ranges::find(homes_, next); seen != homes_.end()) {
        start_ = seen - homes_.begin();
        break;
      }
      homes_.push_back(std::move(next));
    }
  }

  /// The passes from `start` on repeat with this `period`.
  std::int64_t start() const { return start_; }
  std::int64_t period() const { return std::ssize(homes_) - start_; }
  const Homes& before(std::int64_t pass) const {
    return homes_[pass < start_ ? pass : start_ + (pass - start_) % period()];
  }
  /// For each buffer, the state that it was made for, or -1.
  const std::vector<int>& owners() const { return owners_; }

 private:
  int spare(int state, const Homes& in_use) {
    for (int buffer = 0;; ++buffer) {
      if (buffer == std::ssize(owners_)) owners_.push_back(state);
      if (owners_[buffer] == state && std::ranges::count(in_use, buffer) == 0) return buffer;
    }
  }

  std::vector<int> owners_;
  std::vector<Homes> homes_;
  std::int64_t start_ = 0;
};

/// A buffer that the last pass does not read can be its state's result meanwhile.
std::vector<Address> place_buffers(const Rotation& rotation, const Rotation::Homes& last,
                                   const Graph& graph, const OpaqueArrays& arrays,
                                   Workspace& workspace) {
  std::vector<Address> buffers = arrays.operands;
  for (int buffer = std::ssize(buffers); buffer < std::ssize(rotation.owners()); ++buffer) {
    const int state = rotation.owners()[buffer];
    const Node& value = *graph.outputs[state];
    const bool is_free = std::ranges::count(last, buffer) == 0 &&
                         std::ranges::count(buffers, arrays.results[state]) == 0;
    buffers.push_back(is_free ? arrays.results[state]
                              : workspace.scratch(value.size() * itemsize(value.dtype)));
  }
  return buffers;
}

/// The step of another plan, whose slots lie at these addresses of this one.
Step relocated(Step step, const std::vector<Address>& slots) {
  const auto move = [&](Address& address) {
    address = {slots[address.slot].slot, slots[address.slot].offset + address.offset};
  };
  const auto kernel = [&](KernelCall& call) {
    for (Patch& patch : call.patches) {
      Address address{patch.slot};
      std::memcpy(&address.offset, &call.arguments[patch.position], sizeof(address.offset));
      move(address);
      std::memcpy(&call.arguments[patch.position], &address.offset, sizeof(address.offset));
      patch.slot = address.slot;
    }
  };
  const auto product = [&](MatmulCall& call) {
    for (Address* each : {&call.a.address, &call.b.address, &call.c.address, &call.scratch})
      move(*each);
  };
  const auto opaque = [&](OpaqueCall& call) {
    for (OpaqueCall::Array& array : call.operands) move(array.address);
    for (OpaqueCall::Array& array : call.results) move(array.address);
    move(call.scratch);
  };
  std::visit(Overloaded{kernel, product, opaque}, step.call);
  if (step.gate) move(step.gate->address);
  return step;
}

}  // namespace

NodePtr with_fewer_operands(const Node& loop) {
  kind::Loop how = *loop.as<kind::Loop>();
  std::vector<NodePtr> inputs = loop.operands;
  for (int i = 0; i < how.states; ++i) inputs[i] = variable(Expr(inputs[i])).node();
  const auto outputs = applied({.outputs = without_marks(how.step->outputs)}, inputs);
  const NodeSet cheap = cheaper_than_reading({inputs.begin() + how.states, inputs.end()});
  inputs.resize(how.states);
  how.step = std::make_shared<Graph>(enclose(outputs, inputs, cheap));
  std::ranges::copy_n(loop.operands.begin(), how.states, inputs.begin());
  return make_node(how, loop.dtype, loop.shape, inputs);
}

std::vector<Step> loop_steps(const kind::Loop& loop, const OpaqueArrays& arrays,
                             const OuterPlan& outer) {
  Graph whole = recording(loop);
  whole.scalar_count = outer.slots.scalar_count;
  // Before the last pass, a state that takes over a buffer is not written: its output is empty.
  Graph changes = whole;
  for (NodePtr& output : std::span(changes.outputs).first(loop.states)) {
    if (output->is<kind::Input>()) output = constant(0.0, float32, {0});
  }
  Plan usual, last;
  std::int64_t passes = 0;  // before the last
  // A stencil that can take so many steps at once may not be able to take just those left over.
  for (std::int64_t most = std::min(loop.count, max_time_steps);; most = usual.time_steps - 1) {
    usual = plan_pass(changes, loop.states, most, outer);
    passes = (loop.count - 1) / usual.time_steps;
    const std::int64_t rest = loop.count - passes * usual.time_steps;
    const bool is_alike = rest == usual.time_steps && changes.outputs == whole.outputs;
    last = is_alike ? usual : plan_pass(whole, loop.states, rest, outer);
    if (last.time_steps == rest) break;
  }

  const Rotation rotation(loop, passes);
  const std::vector<Address> buffers =
      place_buffers(rotation, rotation.before(passes), whole, arrays, outer.workspace);
  const std::int64_t bytes = std::max(usual.workspace_bytes, last.workspace_bytes);
  const Address workspace = bytes > 0 ? outer.workspace.scratch(bytes) : Address();

  std::vector<Step> steps;
  const auto add_pass = [&](std::int64_t pass) {
    std::vector<Address> slots{workspace, {Slots::fault}, {Slots::random_state}};
    for (const int buffer : rotation.before(pass)) slots.push_back(buffers[buffer]);
    slots.insert(slots.end(), arrays.results.begin() + loop.states, arrays.results.end());
    for (int i = 0; i < std::ssize(arrays.results); ++i) {
      const bool goes_on = i < loop.states && pass < passes;
      slots.push_back(goes_on ? buffers[rotation.before(pass + 1)[i]] : arrays.results[i]);
    }
    for (int i = 0; i < whole.scalar_count; ++i) slots.push_back({outer.slots.scalar(i)});
    for (const Step& step : (pass < passes ? usual : last).steps)
      steps.push_back(relocated(step, slots));
  };

  const std::int64_t rounds = (passes - rotation.start()) / rotation.period();
  std::int64_t pass = 0;
  if (rounds > 1 && !usual.steps.empty()) {
    while (pass < rotation.start()) add_pass(pass++);
    const std::size_t first = steps.size();
    while (pass < rotation.start() + rotation.period()) add_pass(pass++);
    steps[first].repeats.insert(steps[first].repeats.begin(), {steps.size() - first, rounds});
    for (Step& step : std::span(steps).subspan(first)) step.runs *= rounds;
    pass = rotation.start() + rounds * rotation.period();
  }
  for (pass = usual.steps.empty() ? passes : pass; pass <= passes; ++pass) add_pass(pass);
  return steps;
}

}  // namespace warpfuse
