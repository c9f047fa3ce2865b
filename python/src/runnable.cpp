#include "runnable.hpp"

#include <fmt/ranges.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <algorithm>

#include "gil.hpp"
#include "runtime/faults.hpp"
#include "support.hpp"
#include "warpfuse/runtime.hpp"

namespace warpfuse::python {
namespace {

/// ContextVars, which `warpfuse.options` sets.
PyObject* deterministic_variable = nullptr;
PyObject* portable_variable = nullptr;

nb::object allocate(Runnable& runnable, const Arguments& arguments, std::size_t output) {
  const std::vector<Spec>& specs = runnable.program.outputs();
  try {
    if (!runnable.allocators.is_valid() || runnable.library != arguments.library() ||
        runnable.location != arguments.location()) {
      nb::list made;
      const nb::object allocator = nb::module_::import_("warpfuse._libraries").attr("allocator");
      const nb::handle like = arguments.library() ? arguments.first_array() : Py_None;
      for (const Spec& spec : specs) made.append(allocator(like, spec));
      runnable.library = arguments.library();
      runnable.location = arguments.location();
      runnable.allocators = std::move(made);
    }
    return nb::borrow(PyList_GET_ITEM(runnable.allocators.ptr(), output))();
  } catch (nb::python_error& cause) {
    const auto& [shape, dtype] = specs[output];
    fail_from(cause, fmt::format("cannot allocate {} bytes on {} for a result of {}{}",
                                 element_count(shape) * itemsize(dtype), name(arguments.location()),
                                 name(dtype), shape));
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

void run(const Program& program, const Arguments& arguments) {
  const Library& library = *arguments.library();
  const Location location = arguments.location();
  library.refuse_recording();
  share_faults_of_autograd();
  TorchAllocator torch_allocator(library.torch);
  Call call = to_call(arguments);
  call.options.stream = library.current_stream(location);
  if (library.torch != nullptr && !location.is_cpu()) call.options.allocator = &torch_allocator;

  const Unlocked unlocked;
  program.run(call);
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
      array = allocate(state, arguments, i);
      arguments.outputs[i] = arguments.view(array, Use::fill);
    } else if (library_of(array)->torch != nullptr) {
      written_tensors.push_back(array);
    }
  }
  runner ? runner(state.program, arguments) : run(state.program, arguments);
  if (written_tensors.empty()) return;
  library_of(written_tensors[0])->adapter.attr("mark_written")(to_list(written_tensors));
}

void bind_programs(nb::module_& module) {
  deterministic_variable = PyContextVar_New("deterministic", nullptr);
  module.attr("deterministic") = nb::handle(deterministic_variable);
  portable_variable = PyContextVar_New("portable", nullptr);
  module.attr("portable") = nb::handle(portable_variable);

  nb::class_<Runnable>(module, "Program")
      .def("__call__", call_program)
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
