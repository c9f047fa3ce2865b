#include "runnable.hpp"

#include <fmt/ranges.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <algorithm>
#include <map>

#include "gil.hpp"
#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "plan/plan.hpp"
#include "runtime/call_key.hpp"
#include "runtime/faults.hpp"
#include "runtime/lifetimes.hpp"
#include "runtime/location.hpp"
#include "support.hpp"
#include "tracing.hpp"
#include "warpfuse/math.hpp"
#include "warpfuse/runtime.hpp"

namespace warpfuse::python {
namespace {

/// ContextVars, which `warpfuse.options` sets.
PyObject* deterministic_variable = nullptr;
PyObject* portable_variable = nullptr;
/// The list of the open blocks of `warpfuse.torch.record`.
PyObject* recordings = nullptr;

[[noreturn]] void fail_to_allocate(nb::python_error& cause, const Spec& spec, Location location) {
  fail_from(cause, fmt::format("cannot allocate {} bytes on {} for a result of {}{}",
                               element_count(spec.shape) * itemsize(spec.dtype), name(location),
                               name(spec.dtype), spec.shape));
}

nb::object allocate_result(Runnable& runnable, const Arguments& arguments, std::size_t output) {
  const std::vector<Spec>& specs = runnable.program.outputs();
  const auto location = arguments.is_meta() ? std::nullopt : std::optional(arguments.location());
  try {
    if (!runnable.allocators.is_valid() || runnable.library != arguments.library() ||
        runnable.location != location) {
      nb::list made;
      const nb::object allocator = nb::module_::import_("warpfuse._libraries").attr("allocator");
      const nb::handle like = arguments.library() ? arguments.first_array() : Py_None;
      for (const Spec& spec : specs) made.append(allocator(like, spec));
      runnable.library = arguments.library();
      runnable.location = location;
      runnable.allocators = std::move(made);
    }
    return nb::borrow(PyList_GET_ITEM(runnable.allocators.ptr(), output))();
  } catch (nb::python_error& cause) {
    fail_to_allocate(cause, specs[output], arguments.location());
  }
}

bool is_set(PyObject* variable) {
  PyObject* value = nullptr;
  if (PyContextVar_Get(variable, Py_False, &value) != 0) nb::raise_python_error();
  return nb::steal(value).is(Py_True);
}

/// PyTorch runs a GPU's backward passes on a thread of its own, where nobody would collect a fault.
void share_faults_of_autograd() {
  thread_local bool is_known = false;
  if (std::exchange(is_known, true)) return;
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  if (std::string_view(name.data()).starts_with("pt_autograd")) share_faults();
}

/// Gives its plan to each recording that has a target. Returns the last such target, or "".
std::string note_in_recordings(const Program& program, const Call& call) {
  std::string target;
  if (PyList_GET_SIZE(recordings) == 0) return target;
  for (nb::handle recording : nb::tuple(nb::handle(recordings))) {
    const nb::object named = recording.attr("target");
    if (named.is_none()) continue;
    target = nb::str(named).c_str();
    Report report = [&] {
      const Unlocked unlocked;
      return program.explain(call, target);
    }();
    recording.attr("plans").attr("append")(std::move(report));
  }
  return target;
}

/// Its methods are called without Python's lock.
class BoxKeeper final : public Keeper {
 public:
  BoxKeeper(const Program& program, Arguments& arguments, std::span<const Place> places,
            std::string_view donated)
      : program_(program), arguments_(arguments), places_(places), donated_(donated) {}

  bool is_donated(int input) const override {
    return input < std::ssize(donated_) && donated_[input] != 0;  // a seed comes after them
  }

  void* make_output(int index, std::optional<int> over) override {
    const Relocked locked;
    if (over) arguments_.results[index] = places_[index].reuse(arguments_.arrays[*over]);
    return arguments_.view(result(index), Use::fill).data;
  }

  void drop_input(int index) override {
    const Relocked locked;
    arguments_.arrays[index] = nb::none();
  }

  std::shared_ptr<void> make_room(std::int64_t bytes) override {
    if (!arguments_.is_meta()) return allocate(bytes, arguments_.location(), options);
    const Relocked locked;
    const nb::object allocator = arguments_.library()->adapter.attr("allocator");
    const auto drop = [](void* tensor) {
      const Relocked locked_again;
      nb::handle(static_cast<PyObject*>(tensor)).dec_ref();
    };
    return {allocator(arguments_.first_array(), spec({bytes}, uint8))().release().ptr(), drop};
  }

  /// With the lock. Allocates it, the first time.
  nb::handle result(std::size_t index) {
    nb::object& array = arguments_.results[index];
    try {
      if (array.is_none()) array = places_[index].allocate();
    } catch (nb::python_error& cause) {
      fail_to_allocate(cause, program_.outputs()[index], arguments_.location());
    }
    return array;
  }

  Options options;

 private:
  const Program& program_;
  Arguments& arguments_;
  std::span<const Place> places_;
  std::string_view donated_;
};

/// Makes and drops meta tensors as a call on `target` would real ones, so that they can be counted.
void rehearse(const Program& program, const Call& call, const std::string& target, Keeper& keeper) {
  const Unlocked unlocked;
  const CallKey key(program.graph(), program.outputs(), call);
  const Plan plan = make_plan(program.graph(), key.signature(), named_gpu(target));
  std::vector<std::uint64_t> words(plan.slots.count() + plan.rooms.size());
  Lifetimes(plan).follow(call, keeper, words, [](auto...) {});
}

void run(const Program& program, const Arguments& arguments, BoxKeeper* keeper = nullptr) {
  const Library& library = *arguments.library();
  const Location location = arguments.location();
  library.refuse_recording();
  share_faults_of_autograd();
  TorchAllocator torch_allocator(library.torch);
  Call call = to_call(arguments);
  const std::string target = note_in_recordings(program, call);
  if (arguments.is_meta()) {
    if (keeper != nullptr && !target.empty()) rehearse(program, call, target, *keeper);
    return;
  }
  call.options.stream = library.current_stream(location);
  if (library.torch != nullptr && !location.is_cpu()) call.options.allocator = &torch_allocator;
  if (keeper != nullptr) keeper->options = call.options;

  const Unlocked unlocked;
  program.run(call, keeper);
  // A library that names no stream cannot be told when its memory is written, or free again.
  if (!library.has_streams && !location.is_cpu()) synchronize(location, call.options.stream);
}

void run_in_autograd(nb::handle runnable, Arguments& arguments, const std::vector<bool>& wanted) {
  if (!std::ranges::all_of(arguments.results, &nb::object::is_none)) {
    fail("out= cannot take results that need gradients: call under torch.no_grad(), or drop it");
  }
  const nb::object results =
      nb::module_::import_("warpfuse._bridge.autograd")
          .attr("record")(runnable, wanted, to_list(arguments.arrays), to_list(arguments.scalars));
  for (std::size_t i = 0; i < arguments.results.size(); ++i) arguments.results[i] = results[i];
}

nb::object seeded(Runnable& plain) {
  if (!plain.seeded.is_valid()) plain.seeded = nb::cast(Runnable(plain.program.seeded()));
  return plain.seeded;
}

nb::list call_program(nb::handle self, nb::handle arrays, const std::vector<double>& scalars) {
  const nb::args no_args;
  const nb::kwargs no_kwargs;
  Arguments arguments(no_args, no_kwargs, true, false);
  for (nb::handle array : arrays) arguments.add_input(array);
  arguments.scalars.assign(scalars.begin(), scalars.end());
  execute(self, arguments);
  return to_list(arguments.results);
}

/// The program's outputs as part of the trace in progress.
nb::list inline_program(const Runnable& self, nb::handle arrays, nb::handle floats) {
  const Graph& graph = self.program.graph();
  const Nodes order = topological_order(graph.outputs);
  // Its chunks take their turns after those that the trace has already.
  std::map<std::int64_t, std::int64_t> serials;
  for (const NodePtr& node : order) serials[serial_of(*node)];
  for (auto& [old, renewed] : serials) renewed = next_serial();
  const auto rule = [&](const Node& old, const NodePtr& node) {
    if (const auto* input = old.as<kind::Input>()) return to_expr(arrays[input->index]).node();
    if (const auto* scalar = old.as<kind::Scalar>())
      return astype(to_expr(floats[scalar->index]), float64).node();
    return serial_of(old) < 0 ? with_views_merged(node)
                              : with_serial(*node, serials[serial_of(old)]);
  };
  nb::list outputs;
  for (const NodePtr& node : transform(graph.outputs, order, rule))
    outputs.append(wrap(Expr(node)));
  return outputs;
}

}  // namespace

Call to_call(const Arguments& arguments) {
  return {arguments.inputs,
          arguments.scalars,
          arguments.outputs,
          {.deterministic = is_set(deterministic_variable), .portable = is_set(portable_variable)}};
}

nb::object with_seed(nb::handle runnable, Arguments& arguments) {
  Runnable& plain = *nb::inst_ptr<Runnable>(runnable);
  if (!plain.draws || !arguments.is_torch()) return nb::borrow(runnable);
  arguments.add_input(arguments.runs()
                          ? arguments.library()->adapter.attr("draw_seed")(arguments.first_array())
                          : nb::cast(spec({}, int64)));
  return seeded(plain);
}

void execute(nb::handle runnable, Arguments& arguments, const Runner& runner) {
  const nb::object chosen = with_seed(runnable, arguments);
  Runnable& state = *nb::inst_ptr<Runnable>(chosen);
  const std::size_t count = state.program.outputs().size();
  arguments.results.resize(count, nb::none());
  const std::vector<bool> wanted = arguments.tracked();
  if (!wanted.empty() && std::ranges::any_of(state.program.outputs(), is_float, &Spec::dtype)) {
    if (runner) fail("this call cannot record gradients: call under torch.no_grad(), or detach");
    return run_in_autograd(chosen, arguments, wanted);
  }
  arguments.outputs.resize(count);
  std::vector<nb::handle> written_tensors;
  for (std::size_t i = 0; i < count; ++i) {
    nb::object& array = arguments.results[i];
    if (array.is_none()) {
      array = allocate_result(state, arguments, i);
      arguments.outputs[i] = arguments.view(array, Use::fill);
    } else if (library_of(array)->torch != nullptr) {
      written_tensors.push_back(array);
    }
  }
  runner ? runner(state.program, arguments) : run(state.program, arguments);
  if (written_tensors.empty()) return;
  library_of(written_tensors[0])->adapter.attr("mark_written")(to_list(written_tensors));
}

void execute_boxed(nb::handle runnable, Arguments& arguments, std::span<const Place> places,
                   std::string_view donated) {
  const nb::object chosen = with_seed(runnable, arguments);
  const Program& program = nb::inst_ptr<Runnable>(chosen)->program;
  std::vector<nb::handle> updated;
  for (std::size_t i = 0; const Spec& spec : program.outputs()) {
    if (const Place& place = places[i++]; place.updated) {
      const nb::handle array = arguments.arrays[*place.updated];
      updated.push_back(arguments.results.emplace_back(nb::borrow(array)));
      arguments.outputs.push_back(arguments.view(array, Use::update));
    } else {
      arguments.results.push_back(nb::none());
      arguments.outputs.push_back({nullptr, spec.dtype, spec.shape, place.strides});
    }
  }
  BoxKeeper keeper(program, arguments, places, donated);
  run(program, arguments, &keeper);
  for (std::size_t i = 0; i < arguments.results.size(); ++i) keeper.result(i);
  if (!updated.empty()) arguments.library()->adapter.attr("mark_written")(to_list(updated));
}

void bind_programs(nb::module_& module) {
  recordings = nb::list().release().ptr();
  module.attr("recordings") = nb::handle(recordings);
  deterministic_variable = PyContextVar_New("deterministic", nullptr);
  module.attr("deterministic") = nb::handle(deterministic_variable);
  portable_variable = PyContextVar_New("portable", nullptr);
  module.attr("portable") = nb::handle(portable_variable);

  nb::class_<Runnable>(module, "Program")
      .def("__call__", call_program)
      .def("inline", inline_program)
      .def_prop_ro("communicates",
                   [](const Runnable& self) { return !self.program.graph().partners.empty(); })
      .def_prop_ro("attends",
                   [](const Runnable& self) {
                     return std::ranges::any_of(topological_order(self.program.graph().outputs),
                                                &Node::is<kind::Attention>);
                   })
      .def_prop_ro(
          "outputs", [](const Runnable& self) { return self.program.outputs(); },
          nb::rv_policy::move)
      .def_ro("draws", &Runnable::draws)
      .def_prop_ro("seeded", seeded)
      .def_ro("splits", &Runnable::splits);
  nb::class_<SplitProgram>(module, "SplitProgram")
      .def("__init__",
           [](SplitProgram* self, const Runnable& whole, const std::vector<bool>& wanted) {
             new (self) SplitProgram(whole.program, wanted);
           })
      .def_prop_ro("differentiable", &SplitProgram::differentiable)
      .def_prop_ro("saved", &SplitProgram::saved)
      .def("forward", [](const SplitProgram& self) { return Runnable(self.forward()); })
      .def("backward", [](const SplitProgram& self, const std::vector<bool>& given) {
        const auto [program, inputs] = self.backward(given);
        return nb::make_tuple(Runnable(program), inputs);
      });
}

}  // namespace warpfuse::python
