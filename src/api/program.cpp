#include "warpfuse/program.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <mutex>
#include <sstream>

#include "device/device.hpp"
#include "dist/history.hpp"
#include "gradient/split.hpp"
#include "graph/transform.hpp"
#include "plan/plan.hpp"
#include "report/profile.hpp"
#include "report/report.hpp"
#include "runtime/bounded_cache.hpp"
#include "runtime/call_key.hpp"
#include "runtime/faults.hpp"
#include "runtime/loaded_plan.hpp"
#include "runtime/location.hpp"
#include "support.hpp"

namespace warpfuse {

struct Program::State {
  static constexpr std::size_t max_plans = 64;

  Graph graph;
  std::vector<Spec> outputs;
  BoundedCache<LoadedPlan> plans{max_plans};
  BoundedCache<std::vector<TargetPlans>> target_plans{max_plans};

  /// Where a call that is about to run does so. Throws unless it has all its arrays.
  Location checked_location(const Call& call) const {
    require_arrays(call);
    if (call.outputs.empty() && !outputs.empty()) {
      fail("the function has {} outputs, but the call has none", outputs.size());
    }
    return location_of(call);
  }

  std::shared_ptr<const LoadedPlan> plan_for(const CallKey& key, Device& device) {
    if (auto plan = plans.find(key.bytes())) return plan;
    // No lock is held here. Threads that race plan twice, but the kernel cache compiles once.
    Plan plan = make_plan(graph, key.signature(), device.gpu());
    return plans.insert(key.bytes(), std::make_shared<LoadedPlan>(std::move(plan), device));
  }

  void count_call() const {
    for (const dist::Partner& partner : graph.partners) ++partner.ranks->calls;
  }

  /// An earlier call's fault ends this one. Where other ranks count on it, that comes afterwards.
  template <class Launch>
  void launch_unless_faulted(Device& device, Stream stream, const Launch& launch) const {
    if (graph.partners.empty()) raise_fault(device, stream);
    launch();
    if (!graph.partners.empty()) raise_fault(device, stream);
  }

  bool is_diverted(const CallKey& key) const {
    if (host_routing().instead) host_routing().instead(graph, key.signature());
    return host_routing().instead != nullptr;
  }

  void also_compile(const CallKey& key) {
    const std::vector<std::string>& entries = host_routing().also_compile;
    if (entries.empty()) return;
    const std::string whole_key = fmt::format("{}{}", entries, key.bytes());
    auto groups = target_plans.find(whole_key);
    if (!groups) {
      auto made = std::make_shared<std::vector<TargetPlans>>();
      for (const std::string& entry : entries) {
        TargetPlans& group = made->emplace_back();
        std::istringstream targets(entry);
        for (std::string target; std::getline(targets, target, '|');) {
          const Gpu& gpu = named_gpu(target);
          group.emplace_back(make_plan(graph, key.signature(), gpu), gpu.architecture());
        }
      }
      groups = target_plans.insert(whole_key, std::move(made));
    }
    compile_for(*groups);  // at every call, since a kernel folder may have been opened
  }
};

struct PreparedProgram::State {
  std::shared_ptr<Program::State> program;
  Location location;
  std::string key;
  Signature signature;

  // All null where the reference evaluator runs.
  Device* device = nullptr;
  std::shared_ptr<const LoadedPlan> plan;
  std::shared_ptr<void> workspace;
  std::mutex workspace_turn;
};

namespace {

/// The GPU that the arrays lie on, or else the current one. Null if there is none.
Device* implied_gpu(const Call& call) {
  const auto location = call.location();
  Device* device = location ? device_at(*location) : nullptr;
  return device != nullptr ? device : device_at(default_location());
}

[[noreturn]] void fail_unprepared(const Signature& prepared, const Signature& given) {
  const auto compare = [](std::string_view role, const auto& expected, const auto& actual) {
    for (std::size_t i = 0; i < expected.size(); ++i) {
      if (expected[i] == actual[i]) continue;
      fail(
          "{} {} was prepared with strides {} and alignment {}, but has strides {} and alignment "
          "{}",
          role, i, expected[i].strides, expected[i].alignment, actual[i].strides,
          actual[i].alignment);
    }
  };
  compare("input", prepared.inputs, given.inputs);
  compare("output", prepared.outputs, given.outputs);
  if (given.overlaps != prepared.overlaps) {
    fail("the outputs do not overlap the inputs as they did when the function was prepared");
  }
  fail("the launch asks to be {}, but the function was not prepared so",
       given.portable != prepared.portable ? "portable" : "deterministic");
}

}  // namespace

std::optional<Location> Call::location() const {
  std::optional<Location> found;
  for (const auto arrays : {inputs, outputs}) {
    for (const ArrayView& array : arrays) {
      if (!array.location) continue;
      if (found && *found != *array.location) {
        fail("the arrays of one call must lie on one device, not on both {} and {}", name(*found),
             name(*array.location));
      }
      found = array.location;
    }
  }
  return found ? found : options.location;
}

Program::Program(Graph graph) : state_(std::make_shared<State>()) {
  for (const NodePtr& output : graph.outputs)
    state_->outputs.push_back({output->shape, output->dtype});
  state_->graph = std::move(graph);
}

const std::vector<Spec>& Program::inputs() const { return state_->graph.inputs; }
const std::vector<Spec>& Program::outputs() const { return state_->outputs; }
int Program::scalar_count() const { return state_->graph.scalar_count; }
const Graph& Program::graph() const { return state_->graph; }

void Program::run(const Call& call, Keeper* keeper) const {
  state_->count_call();
  const Location location = keeper != nullptr ? location_of(call) : state_->checked_location(call);
  Device* device = device_at(location);
  const CallKey key(state_->graph, state_->outputs, call, device);
  if (location.is_cpu() && state_->is_diverted(key)) return;
  if (location.is_cpu()) state_->also_compile(key);
  if (device == nullptr) return evaluate_on_host(state_->graph, call, keeper);

  state_->launch_unless_faulted(*device, call.options.stream, [&] {
    const auto plan = state_->plan_for(key, *device);
    if (keeper != nullptr) return plan->launch(call, *keeper);
    const std::int64_t bytes = plan->workspace_bytes();
    plan->launch(call, bytes > 0 ? allocate(bytes, location, call.options) : nullptr);
  });
}

Report Program::explain(const Call& call, std::string_view target) const {
  const CallKey key(state_->graph, state_->outputs, call);
  if (state_->is_diverted(key)) return {};
  const Device* device = target.empty() ? implied_gpu(call) : nullptr;
  const Gpu gpu =
      device != nullptr ? as_known(*device) : named_gpu(target.empty() ? "h100" : target);
  return describe_plan(make_plan(state_->graph, key.signature(), gpu), gpu, call);
}

Report Program::profile(const Call& call) const {
  return Rehearsal(state_->graph, state_->outputs, call).profile();
}

Report Program::precompile(const Call& call, std::string_view target) const {
  if (target.empty() && implied_gpu(call) == nullptr) {
    fail("precompile: there is no GPU here, so name a target, such as h100");
  }
  return explain(call, target);
}

PreparedProgram Program::prepare(const Call& call) const {
  const Location location = location_of(call);
  Device* device = device_at(location);
  const CallKey key(state_->graph, state_->outputs, call, device);
  if (location.is_cpu()) state_->also_compile(key);

  auto state = std::make_shared<PreparedProgram::State>();
  state->program = state_;
  state->location = location;
  state->key = key.bytes();
  state->signature = key.signature();
  if (device != nullptr) {
    state->device = device;
    state->plan = state_->plan_for(key, *device);
    if (const std::int64_t bytes = state->plan->workspace_bytes(); bytes > 0) {
      state->workspace = device->allocate_unordered(bytes);
    }
  }
  PreparedProgram prepared;
  prepared.state_ = std::move(state);
  return prepared;
}

void PreparedProgram::launch(const Call& call) const {
  if (!state_) fail("launch: nothing was prepared");
  State& state = *state_;
  const Program::State& program = *state.program;
  program.count_call();
  Call completed = call;
  completed.options.deterministic |= state.signature.deterministic;
  completed.options.portable |= state.signature.portable;
  completed.options.location = state.location;
  if (const Location location = program.checked_location(completed); location != state.location) {
    fail("the function was prepared for {}, but the arrays lie on {}", name(state.location),
         name(location));
  }
  const CallKey key(program.graph, program.outputs, completed, state.device);
  if (key.bytes() != state.key) fail_unprepared(state.signature, key.signature());
  if (state.device == nullptr) return evaluate_on_host(program.graph, call);

  Device& device = *state.device;
  Stream stream = call.options.stream;
  program.launch_unless_faulted(device, stream, [&] {
    if (!state.workspace) return state.plan->launch(call, nullptr);
    if (device.capturing(stream)) {
      return state.plan->launch(call, device.allocate(state.plan->workspace_bytes(), stream));
    }
    const std::scoped_lock turn(state.workspace_turn);
    device.wait_for_uses(state.workspace, stream);
    state.plan->launch(call, state.workspace);
  });
}

bool Program::draws() const {
  return std::ranges::any_of(topological_order(state_->graph.outputs), &Node::is<kind::Draw>);
}

Program Program::seeded() const {
  Graph graph = state_->graph;
  const Expr seed(make_node(kind::Input{static_cast<int>(graph.inputs.size())}, int64, {}));
  graph.inputs.push_back({{}, int64});
  std::int64_t drawn = 0;
  graph.outputs = transform(graph.outputs, topological_order(graph.outputs),
                            [&](const Node& old, const NodePtr& node) {
                              return old.is<kind::Draw>() ? (seed + drawn++).node() : node;
                            });
  return Program(std::move(graph));
}

SplitProgram::SplitProgram(const Program& program, const std::vector<bool>& wanted)
    : split_(std::make_shared<Split>(program.state_->graph, wanted)),
      forward_(split_->forward),
      own_outputs_(program.outputs().size()) {}

const std::vector<bool>& SplitProgram::differentiable() const { return split_->differentiable; }
const std::vector<int>& SplitProgram::saved() const { return split_->saved; }

SplitProgram::Backward SplitProgram::backward(const std::vector<bool>& given) const {
  std::vector<int> reached;
  const Program program(split_->backward(given, reached));
  return {program, std::move(reached)};
}

Report SplitProgram::with_backward(
    Report report, const Call& call,
    const std::function<Report(const Program&, const Call&)>& of) const {
  const Program program =
      backward({differentiable().begin(), differentiable().begin() + own_outputs_}).program;
  std::vector<ArrayView> given(call.inputs.begin(), call.inputs.end());
  given.insert(given.end(), call.outputs.begin(), call.outputs.end());
  std::vector<ArrayView> inputs;
  for (const Spec& spec : program.inputs()) {
    const std::size_t from = inputs.size() < saved().size() ? saved()[inputs.size()] : given.size();
    inputs.push_back(from < given.size() ? given[from] : ArrayView::of(spec));
  }
  Options options = call.options;
  options.location = call.location();
  Report backward_pass = of(program, {inputs, call.scalars, {}, options});
  backward_pass.made_up_inputs = report.made_up_inputs;  // cotangents always are
  report.kept = split_->kept;
  report.backward = std::make_shared<Report>(std::move(backward_pass));
  return report;
}

Report SplitProgram::explain(const Call& call, std::string_view target) const {
  const auto of = [&](const Program& pass, const Call& its) { return pass.explain(its, target); };
  return with_backward(of(forward_, call), call, of);
}

Report SplitProgram::profile(const Call& call) const {
  const Rehearsal forward(forward_.state_->graph, forward_.outputs(), call);
  return with_backward(forward.profile(), forward.call(), &Program::profile);
}

Trace::Trace() : outer_partners_(std::exchange(dist::traced_partners(), &partners_)) {}
Trace::~Trace() { dist::traced_partners() = outer_partners_; }

Expr Trace::input(const Spec& spec) {
  check_shape("jit", spec.shape);
  const kind::Input input{static_cast<int>(inputs_.size())};
  return Expr(inputs_.emplace_back(make_node(input, spec.dtype, spec.shape)));
}

Expr Trace::scalar() {
  const kind::Scalar scalar{static_cast<int>(scalars_.size())};
  return Expr::weak(scalars_.emplace_back(make_node(scalar, float64, {})));
}

Program Trace::finish(const std::vector<Expr>& outputs) const {
  Graph graph;
  for (const NodePtr& input : inputs_) graph.inputs.push_back({input->shape, input->dtype});
  graph.scalar_count = static_cast<int>(scalars_.size());
  graph.partners = partners_;
  for (const Expr& output : outputs) graph.outputs.push_back(output.node());
  for (const NodePtr& node : topological_order(graph.outputs)) {
    if (node->is<kind::StandIn>()) {
      fail(
          "the result depends on a {}{} value from inside a loop's step or a checkpoint; return it "
          "from there, in a tuple, list or dict",
          name(node->dtype), node->shape);
    }
    const auto* input = node->as<kind::Input>();
    const auto* scalar = node->as<kind::Scalar>();
    if (input == nullptr && scalar == nullptr) continue;
    const Nodes& own = input != nullptr ? inputs_ : scalars_;
    const std::size_t index = input != nullptr ? input->index : scalar->index;
    if (index >= own.size() || own[index] != node) {
      fail("the result depends on a {}{} value of another trace; pass it as an argument",
           name(node->dtype), node->shape);
    }
  }
  return Program(std::move(graph));
}

}  // namespace warpfuse
