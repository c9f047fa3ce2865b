// Unless a family takes a whole loop, its step is planned as a function of its own, whose launches
// are then given the addresses of one pass after another.
#include <algorithm>
#include <map>
#include <ranges>

#include "graph/views.hpp"
#include "plan/group.hpp"
#include "plan/passes.hpp"
#include "plan/plan.hpp"
#include "plan/rewrite.hpp"
#include "support.hpp"
#include "warpfuse/expr.hpp"

namespace warpfuse {
namespace {

constexpr std::int64_t max_time_steps = 8;  // in one pass
/// Beside a pass of so many launches, a copy of the state costs little.
constexpr std::size_t long_pass = 64;

/// What a loop's steps need to know of the plan around them.
struct OuterPlan {
  const Task& task;
  const Slots& slots;
  Families families;
  std::vector<Address> operands, results;  // the loop's
  std::vector<Strides> strides;            // of the operands, and then of the records
};

/// What is planned for a pass. Its outputs are the next states, and the rows of the records.
struct Pass {
  Graph graph;
  Signature signature;

  Plan plan(const OuterPlan& outer, std::int64_t time_steps = 1, bool may_stop = false) const {
    Signature own = signature;
    own.deterministic = outer.task.deterministic;
    if (graph.outputs.size() == 1) own.time_steps = static_cast<int>(time_steps);
    Gpu gpu = outer.task.gpu;
    gpu.avoids_libraries |= may_stop;
    return make_plan(graph, own, gpu, outer.families);
  }
};

Pass dense_pass(Graph graph, const OuterPlan& outer) {
  graph.scalar_count = outer.slots.scalar_count;
  return {graph, row_major_signature(graph)};
}

Pass pass_of(const kind::Loop& loop, const OuterPlan& outer) {
  Pass pass = dense_pass(*loop.step, outer);
  auto& inputs = pass.signature.inputs;
  for (std::size_t i = loop.states; i < inputs.size(); ++i) inputs[i].strides = outer.strides[i];
  auto stack = outer.strides.begin() + std::ssize(inputs);
  for (Placement& record : std::span(pass.signature.outputs).subspan(loop.states)) {
    record.strides.assign(stack->begin() + 1, stack->end());
    if (!loop.is_checkpoint()) record.row = {loop.states - 1, loop.count, stack->front()};
    ++stack;
  }
  return pass;
}

/// The plan of copies of the first states: of those that are `wanted`, or else of all.
Plan copy_of_states(const kind::Loop& loop, const OuterPlan& outer,
                    const std::function<bool(int)>& wanted = {}) {
  Graph same;
  for (int i = 0; i < loop.states; ++i) {
    const auto& [shape, dtype] = same.inputs.emplace_back(loop.step->inputs[i]);
    same.outputs.push_back(
        make_node(kind::Input{i}, dtype, !wanted || wanted(i) ? shape : Shape{0}));
  }
  return dense_pass(same, outer).plan(outer);
}

/// The states that a pass only scatters into, and those Scatters. They are updated where they lie.
std::map<int, NodePtr> scattered_states(const kind::Loop& loop, const Nodes& order) {
  auto uses = use_counts(order, loop.step->outputs);
  std::map<int, NodePtr> found;
  for (const NodePtr& node : order) {
    const auto* input = node->is<kind::Scatter>() ? node->operands[0]->as<kind::Input>() : nullptr;
    if (input == nullptr || input->index >= loop.states || uses[node->operands[0].get()] > 1)
      continue;
    const NodePtr& next = loop.step->outputs[input->index];
    const bool is_passed_on = std::ranges::count(loop.step->outputs, node) > 0 ||
                              (uses[node.get()] == 1 && next->is<kind::Scatter>());
    if (next == node || (!next->is<kind::Input>() && !is_passed_on)) found[input->index] = node;
  }
  return found;
}

/// Which buffer holds each of the step's inputs, pass by pass. The first buffers are the loop's
/// operands, which are never written. A state that only takes over another's value, as the earlier
/// of two time levels does, takes over its buffer. So the same buffers soon come round again.
class Rotation {
 public:
  using Homes = std::vector<int>;

  /// A state that `stays` is updated in place. If the counter `lingers`, a pass also leaves its
  /// value in the pass before.
  Rotation(const kind::Loop& loop, std::int64_t passes, const std::set<int>& stays, bool lingers)
      : owners_(loop.step->inputs.size(), -1) {
    std::ranges::generate(homes_.emplace_back(owners_.size()), [i = 0]() mutable { return i++; });
    for (start_ = passes; std::ssize(homes_) <= passes;) {
      Homes next = homes_.back();
      for (int i = 0; i < loop.states; ++i) {
        const auto* same = loop.step->outputs[i]->as<kind::Input>();
        Homes in_use = homes_.back();
        if (lingers && i == loop.states - 1 && homes_.size() > 1)
          in_use.push_back(homes_[homes_.size() - 2][i]);
        if (!stays.contains(i)) next[i] = same != nullptr ? in_use[same->index] : spare(i, in_use);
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
                                   std::vector<Address> buffers, const Graph& graph,
                                   const OuterPlan& outer) {
  for (int buffer = std::ssize(buffers); buffer < std::ssize(rotation.owners()); ++buffer) {
    const int state = rotation.owners()[buffer];
    const Node& value = *graph.outputs[state];
    const bool is_free = std::ranges::count(last, buffer) == 0 &&
                         std::ranges::count(buffers, outer.results[state]) == 0;
    buffers.push_back(is_free ? outer.results[state]
                              : outer.task.workspace.scratch(value.size() * itemsize(value.dtype)));
  }
  return buffers;
}

/// The launches of `plan`, which reads the `inputs` and writes the `outputs`.
std::vector<Step> steps_at(const Plan& plan, std::span<const Step> own, const Address& workspace,
                           std::span<const Address> inputs, std::span<const Address> outputs,
                           const OuterPlan& outer) {
  std::vector<Address> slots{{Slots::none}, {Slots::fault}, {Slots::random_state}};
  slots.insert(slots.end(), inputs.begin(), inputs.begin() + plan.slots.input_count);
  slots.insert(slots.end(), outputs.begin(), outputs.begin() + plan.slots.output_count);
  for (int i = 0; i < outer.slots.scalar_count; ++i) slots.push_back({outer.slots.scalar(i)});
  for (const Room& room : plan.rooms) slots.push_back({workspace.slot, room.offset});
  std::vector<Step> steps;
  for (const Step& step : own) steps.push_back(relocated(step, slots));
  return steps;
}

void add_steps(const Plan& plan, const Address& workspace, std::span<const Address> inputs,
               std::span<const Address> outputs, const OuterPlan& outer, std::vector<Step>& steps) {
  std::ranges::move(steps_at(plan, plan.steps, workspace, inputs, outputs, outer),
                    std::back_inserter(steps));
}

/// The same for a pass that repeats, which is worth compiling kernels that share launches. Its
/// steps follow the `late` ones of the pass before.
void add_shared_steps(const Plan& plan, const Address& workspace, std::span<const Address> inputs,
                      std::span<const Address> outputs, const OuterPlan& outer,
                      std::vector<Step>& steps, std::vector<Step> late = {}) {
  std::set<int> written{workspace.slot, Slots::random_state};
  for (const Address& output : outputs) written.insert(output.slot);
  written.erase(Slots::none);
  add_steps(plan, workspace, inputs, outputs, outer, late);
  share_launches(late, written, outer.families);
  std::ranges::move(late, std::back_inserter(steps));
}

/// Makes the steps from `first` on run so many times.
void repeat_from(std::size_t first, std::int64_t times, std::vector<Step>& steps) {
  const auto body = steps.begin() + static_cast<std::ptrdiff_t>(first);
  LoopCall loop{{std::move_iterator(body), std::move_iterator(steps.end())}, times};
  steps.erase(body, steps.end());
  steps.push_back({.call = std::move(loop)});
}

Address shared_workspace(const Plan& a, const Plan& b, const OuterPlan& outer) {
  const std::int64_t bytes = std::max(a.workspace_bytes, b.workspace_bytes);
  return bytes > 0 ? outer.task.workspace.scratch(bytes) : Address();
}

/// A loop whose `pass` is listed once, after a copy of the state to where the pass reads it.
/// Rotating buffers list it several times, which nested loops would multiply.
std::vector<Step> listed_once(const kind::Loop& loop, const Plan& pass, const OuterPlan& outer) {
  std::vector<Address> inputs = outer.operands;
  std::vector<Step> steps;
  if (loop.count == 1) {
    add_steps(pass, shared_workspace(pass, pass, outer), inputs, outer.results, outer, steps);
    return steps;
  }
  for (int i = 0; i < loop.states; ++i) {
    const Node& x = *loop.step->outputs[i];
    inputs[i] = outer.task.workspace.scratch(x.size() * itemsize(x.dtype));
  }
  const Plan copy = copy_of_states(loop, outer);
  const Address workspace = shared_workspace(pass, copy, outer);
  add_steps(copy, workspace, outer.operands, outer.results, outer, steps);
  const std::size_t first = steps.size();
  add_steps(copy, workspace, outer.results, inputs, outer, steps);
  add_shared_steps(pass, workspace, inputs, outer.results, outer, steps);
  repeat_from(first, loop.count, steps);
  return steps;
}

/// A loop that stops. Any pass may be its last, so each updates the results in place.
std::vector<Step> until_stopped(const kind::Loop& loop, Pass whole, const OuterPlan& outer) {
  Pass start = whole;
  for (int i = 0; i < std::ssize(start.graph.outputs); ++i) {
    NodePtr& x = start.graph.outputs[i];
    if (i < loop.states) {
      x = make_node(kind::Input{i}, x->dtype, x->shape);
      whole.signature.overlaps.push_back({i, i, true});
      continue;
    }
    x = constant(0.0, x->dtype, stacked(x->shape, loop.count));
    start.signature.outputs[i] = {outer.strides[outer.operands.size() + i - loop.states]};
  }
  const Plan first = start.plan(outer), pass = whole.plan(outer, 1, true);
  const Address workspace = shared_workspace(first, pass, outer);
  std::vector<Address> inputs = outer.operands;
  std::vector<Step> steps;
  add_steps(first, workspace, inputs, outer.results, outer, steps);
  std::ranges::copy_n(outer.results.begin(), loop.states, inputs.begin());
  LoopCall passes{.condition = outer.results[0]};
  add_shared_steps(pass, workspace, inputs, outer.results, outer, passes.steps);
  steps.push_back({.call = std::move(passes)});
  return steps;
}

/// The plans of a loop whose buffers rotate.
struct RotatingPasses {
  Plan usual, last;
  std::int64_t count = 0;  // before the last

  RotatingPasses(const kind::Loop& loop, const Pass& whole, const std::optional<Plan>& nested,
                 const OuterPlan& outer) {
    // Before the last pass, a state that takes over a buffer is not written: its output is empty.
    Pass changes = whole;
    for (NodePtr& output : std::span(changes.graph.outputs).first(loop.states)) {
      if (output->is<kind::Input>()) output = constant(0.0, float32, {0});
    }
    const bool writes_all = changes.graph.outputs == whole.graph.outputs;
    // A stencil that can take so many steps at once may not be able to take just those left over.
    for (std::int64_t most = std::min(loop.count, max_time_steps);; most = usual.time_steps - 1) {
      usual = nested && writes_all ? *nested : changes.plan(outer, nested ? 1 : most);
      count = (loop.count - 1) / usual.time_steps;
      const std::int64_t rest = loop.count - count * usual.time_steps;
      const bool is_alike = rest == usual.time_steps && writes_all;
      last = nested ? *nested : is_alike ? usual : whole.plan(outer, rest);
      if (last.time_steps == rest) break;
    }
  }
};

std::vector<Step> launches(const kind::Loop& loop, const OuterPlan& outer) {
  Pass whole = pass_of(loop, outer);
  if (loop.stops) return until_stopped(loop, whole, outer);
  const Nodes order = topological_order(whole.graph.outputs);
  std::optional<Plan> nested;  // planned once, or the work would double at each level
  if (std::ranges::any_of(order, &Node::is<kind::Loop>)) {
    nested = whole.plan(outer);
    if (loop.count == 1 || leaves_of(nested->steps).size() >= long_pass)
      return listed_once(loop, *nested, outer);
  }

  // A scatter that is not its state's next value is one more output, which lies on that state.
  std::map<int, NodePtr> scattered;
  if (!nested && loop.count > 2) scattered = scattered_states(loop, order);
  std::set<int> stays;
  std::vector<Address> firsts = outer.operands;
  for (const auto& [state, scatter] : scattered) {
    firsts[state] = outer.results[state];
    int output = state;
    if (scatter == whole.graph.outputs[state]) {
      stays.insert(state);
    } else {
      output = static_cast<int>(whole.graph.outputs.size());
      whole.graph.outputs.push_back(scatter);
      whole.signature.outputs.push_back(whole.signature.inputs[state]);
    }
    whole.signature.overlaps.push_back({output, state, true});
  }

  auto [usual, last, passes] = RotatingPasses(loop, whole, nested, outer);
  const std::vector<Step> late_records =
      take_late_records(usual, usual.slots.output(loop.states),
                        usual.slots.output(static_cast<int>(outer.results.size())));
  const Rotation rotation(loop, passes, stays, !late_records.empty());
  const std::vector<Address> buffers =
      place_buffers(rotation, rotation.before(passes), firsts, whole.graph, outer);
  const Address workspace = shared_workspace(usual, last, outer);

  std::vector<Step> steps, late;
  if (!scattered.empty()) {
    const Plan copy = copy_of_states(loop, outer, [&](int i) { return scattered.contains(i); });
    add_steps(copy, shared_workspace(copy, copy, outer), outer.operands, firsts, outer, steps);
  }
  const auto add_pass = [&](std::int64_t pass) {
    std::vector<Address> inputs, outputs = outer.results;
    for (const int buffer : rotation.before(pass)) inputs.push_back(buffers[buffer]);
    for (int i = 0; i < loop.states && pass < passes; ++i) {
      const bool is_written = !whole.graph.outputs[i]->is<kind::Input>();
      outputs[i] = is_written ? buffers[rotation.before(pass + 1)[i]] : Address();
    }
    for (const int state : scattered | std::views::keys) {
      if (!stays.contains(state)) outputs.push_back(inputs[state]);
    }
    if (loop.is_checkpoint()) return add_steps(last, workspace, inputs, outputs, outer, steps);
    add_shared_steps(pass < passes ? usual : last, workspace, inputs, outputs, outer, steps,
                     std::move(late));
    late = steps_at(usual, late_records, workspace, inputs, outputs, outer);
  };

  // A pass with late records also has addresses of the pass before it.
  const std::int64_t start = rotation.start() + (late_records.empty() ? 0 : 1);
  const std::int64_t rounds = (passes - start) / rotation.period();
  const bool is_idle = leaves_of(usual.steps).empty();
  std::int64_t pass = 0;
  if (rounds > 1 && !is_idle) {
    while (pass < start) add_pass(pass++);
    const std::size_t first = steps.size();
    while (pass < start + rotation.period()) add_pass(pass++);
    repeat_from(first, rounds, steps);
    pass = start + rounds * rotation.period();
  }
  for (pass = is_idle ? passes : pass; pass <= passes; ++pass) add_pass(pass);
  return steps;
}

/// Stores the states that start as constants.
std::vector<Step> fills(const Node& loop, const OuterPlan& outer) {
  Graph constants;
  std::vector<Address> places;
  for (std::size_t i = 0; i < loop.operands.size(); ++i) {
    if (reads_operand(loop, *loop.operands[i])) continue;
    constants.outputs.push_back(loop.operands[i]);
    places.push_back(outer.operands[i]);
  }
  const Plan plan = dense_pass(constants, outer).plan(outer);
  std::vector<Step> steps;
  add_steps(plan, shared_workspace(plan, plan, outer), {}, places, outer, steps);
  return steps;
}

/// Gives more first states their room, and stores their `first` values.
void add_prefetched_states(const Graph& first, OuterPlan& outer, std::vector<Step>& steps) {
  Pass pass = dense_pass(first, outer);
  for (std::size_t i = 0; i < first.inputs.size(); ++i)
    pass.signature.inputs[i].strides = outer.strides[i];
  const Plan plan = pass.plan(outer);
  const std::vector<Address> operands = outer.operands;
  for (const NodePtr& x : first.outputs | std::views::reverse) {
    for (std::vector<Address>* arrays : {&outer.operands, &outer.results})
      arrays->insert(arrays->begin(), outer.task.workspace.scratch(x->size() * itemsize(x->dtype)));
    outer.strides.insert(outer.strides.begin(), row_major_strides(x->shape));
  }
  add_steps(plan, shared_workspace(plan, plan, outer), operands, outer.operands, outer, steps);
}

Step launched(kind::Loop loop, const Task& task) {
  const auto [operands, results] = task.opaque_arrays();
  OuterPlan outer{task, task.around.slots, task.families, operands, results};
  const auto add_strides = [&](const Shape& shape, const std::optional<Buffer>& buffer) {
    const bool is_dense = !buffer || buffer->layout == Layout::row_major(shape);
    outer.strides.push_back(is_dense ? row_major_strides(shape)
                                     : *buffer->layout.strides_for(shape));
  };
  const Node& node = *task.group.opaque();
  for (const NodePtr& x : node.operands)
    add_strides(x->shape, reads_operand(node, *x) ? std::optional(task.viewed(x)) : std::nullopt);
  const std::vector<Spec> specs = result_specs(node);
  for (int i = loop.states; i < std::ssize(specs); ++i) add_strides(specs[i].shape, task.result(i));
  LoopCall whole{fills(node, outer)};
  if (const auto prefetching = with_prefetches(node)) {
    add_prefetched_states(prefetching->first, outer, whole.steps);
    loop = prefetching->loop;
  }
  Graph step = *loop.step;
  if (!loop.is_checkpoint()) step.outputs = with_shifts_inside(step.outputs);
  loop.step = std::make_shared<Graph>(std::move(step));
  std::ranges::move(launches(loop, outer), std::back_inserter(whole.steps));
  leaves_of(whole.steps);  // refuses too many
  return {.call = std::move(whole)};
}

/// At best: one launch a step, which reads and writes what changes. `order` is the step's.
double launched_clocks(const kind::Loop& loop, const Nodes& order, const Gpu& gpu) {
  double bytes = 0, work = 0;
  for (const NodePtr& output : loop.step->outputs)
    bytes += 2.0 * static_cast<double>(output->size()) * itemsize(output->dtype);
  for (const NodePtr& node : order) work += static_cast<double>(node->size()) * own_work(*node);
  return static_cast<double>(loop.count) *
         (launch_clocks + memory_clocks(bytes) + arithmetic_clocks(work, gpu));
}

}  // namespace

std::vector<Step> loop_steps(const Task& task) {
  const auto& loop = *task.group.opaque()->as<kind::Loop>();
  if (loop.stops) return {launched(loop, task)};  // a family takes only whole counts
  const Nodes order = topological_order(loop.step->outputs);
  NodeSet outputs;
  for (const NodePtr& output : loop.step->outputs) outputs.insert(output.get());
  Surroundings in_step{task.around.buffer, task.around.same_memory, task.around.slots,
                       rounded_nodes(order, outputs)};
  in_step.approximate = approximate_nodes(order, outputs, in_step.rounded);
  Task whole{task.group, in_step, task.gpu, task.workspace, task.families, task.deterministic};
  return cheapest_steps(whole, {{launched_clocks(loop, order, task.gpu),
                                 [&] { return std::vector{launched(loop, task)}; }}});
}

}  // namespace warpfuse
