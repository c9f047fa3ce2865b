// A call from Python: find or make the trace, gather the outputs, run.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arguments.hpp"
#include "gil.hpp"
#include "guards.hpp"
#include "math/promotion.hpp"
#include "runnable.hpp"
#include "support.hpp"
#include "tracing.hpp"
#include "warpfuse/jit.hpp"

namespace warpfuse::python {
namespace {

constexpr std::size_t max_traces = 1024;  // for each function

/// One trace of a function.
struct Traced {
  nb::object runnable;
  nb::object result;    // the function's result, with `...` in place of each output
  nb::object captured;  // a list of the arrays that follow the arguments among the inputs
  Guards guards;
  nb::object references;      // to the objects whose addresses are in the key
  std::vector<Place> places;  // for `execute_boxed`, once it has run

  std::array<nb::object*, 4> objects() { return {&result, &captured, &guards.owned, &references}; }
  const Program& program() const { return nb::inst_ptr<Runnable>(runnable)->program; }

  /// Adds the captured arrays to the inputs, unless one has changed its shape or type in place.
  bool add_captured(Arguments& arguments) const {
    const std::size_t given = arguments.inputs.size();
    for (nb::handle array : nb::borrow<nb::list>(captured)) {
      const Spec& spec = program().inputs()[arguments.inputs.size()];
      const ArrayView& view = arguments.add_input(array);
      if (view.dtype != spec.dtype || !std::ranges::equal(view.shape, spec.shape)) {
        arguments.inputs.resize(given);
        arguments.arrays.resize(given);
        return false;
      }
    }
    return true;
  }
};

struct Function {
  nb::object function;
  bool constant_floats = false;
  nb::object traces = nb::dict();  // by their arguments' key, oldest first

  std::array<nb::object*, 2> objects() { return {&function, &traces}; }
};

/// Shows the garbage collector a class's `objects()`: a function's globals usually hold it.
template <class T>
nb::type_slots collectable() {
  const traverseproc traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    for (nb::object* object : nb::inst_ptr<T>(self)->objects()) Py_VISIT(object->ptr());
    return 0;
  };
  const inquiry clear = [](PyObject* self) {
    if (!nb::inst_ready(self)) return 0;
    for (nb::object* object : nb::inst_ptr<T>(self)->objects()) *object = nb::none();
    return 0;
  };
  static PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                {Py_tp_clear, reinterpret_cast<void*>(clear)},
                                {0, nullptr}};
  return nb::type_slots(slots);
}

Traced trace(nb::handle self, const Arguments& arguments) {
  Tracing tracing;
  const ScopedValue casts(autocast_type(), arguments.autocast());
  const nb::object returned = self.attr("_trace")(*arguments.parameters(tracing.trace));

  std::vector<Expr> outputs;
  nb::object result = map_leaves(returned[0], [&](nb::handle leaf) -> nb::object {
    if (nb::isinstance<PyExpr>(leaf) || library_of(leaf) != nullptr) {
      outputs.push_back(to_expr(leaf));
      return nb::ellipsis();
    }
    if (leaf.is_none() || PyNumber_Check(leaf.ptr()) || PyUnicode_Check(leaf.ptr()) ||
        nb::isinstance(leaf, nb::type<DType>())) {
      return nb::borrow(leaf);
    }
    fail(
        "a traced function returns arrays, numbers, strings and None, in tuples, lists and dicts, "
        "but not {}",
        class_name(leaf));
  });
  if (outputs.empty()) {
    fail(
        "the traced function returns no array, so it would do nothing: assignment never changes "
        "the caller's arrays, so return the new value and pass out=");
  }

  // What the function itself has just changed, such as a counter, is a side effect and no input.
  // But a value that it set on first use is one, as is any array: those guards trace it once more.
  Guards guards;
  for (nb::handle guard : nb::object(returned[1])) {
    const nb::object old = guard.attr("expected");
    const bool was_unset = old.is_none() || old.is(Py_NotImplemented);
    if (was_unset || library_of(old) != nullptr || Guards::holds(guard)) {
      guards.add(guard, arguments.objects);
    }
  }
  return {nb::cast(Runnable(tracing.trace.finish(outputs))), std::move(result), tracing.captured,
          std::move(guards)};
}

/// Returns a Traced, whose captured arrays it has added to the inputs.
nb::object find_or_trace(nb::handle self, Arguments& arguments) {
  const nb::bytes key = arguments.key();
  const nb::handle traces = nb::inst_ptr<Function>(self)->traces;
  if (nb::object found = nb::borrow(PyDict_GetItem(traces.ptr(), key.ptr())); found.is_valid()) {
    const Traced& traced = *nb::inst_ptr<Traced>(found);
    if (traced.guards.hold(arguments.objects) && traced.add_captured(arguments)) return found;
    // Other traces may hold on to the old values too.
    for (nb::handle entry : nb::list(traces.attr("items")())) {
      if (!nb::cast<Traced&>(entry[1]).guards.hold({})) traces.attr("pop")(entry[0], nb::none());
    }
  }

  nb::object made = nb::cast(trace(self, arguments));
  Traced& traced = *nb::inst_ptr<Traced>(made);
  traced.references = nb::module_::import_("warpfuse._lifetimes")
                          .attr("tie")(traces, key, to_list(arguments.objects));
  if (nb::len(traces) >= max_traces) traces.attr("pop")(nb::borrow(*traces.begin()), nb::none());
  traces[key] = made;
  if (!traced.add_captured(arguments)) fail("a captured array changed its shape while tracing");
  return made;
}

/// Lists the caller's array for each output in `result`, or None where `out` leaves it open.
void match_out(nb::handle result, nb::handle out, std::pmr::vector<nb::object>& arrays) {
  if (result.is(Py_Ellipsis)) return arrays.push_back(nb::borrow(out));
  const bool is_dict = PyDict_Check(result.ptr());
  if (!is_dict && !is_list_or_tuple(result)) {
    if (!out.is_none()) fail("out= has {} where the result is no array", class_name(out));
    return;
  }
  if (!out.is_none() && (is_dict ? !PyDict_Check(out.ptr()) : !is_list_or_tuple(out))) {
    fail("out= has {} where the result has a {}", class_name(out), class_name(result));
  }
  if (!out.is_none() && nb::len(out) != nb::len(result)) {
    fail("out= has {} items where the result has {}", nb::len(out), nb::len(result));
  }
  std::size_t position = 0;
  for (nb::handle entry : result) {
    const nb::object key = is_dict ? nb::borrow(entry) : nb::int_(position++);
    if (is_dict && !out.is_none() && PyDict_Contains(out.ptr(), key.ptr()) != 1) {
      fail("out= lacks the result's key {}", nb::repr(key).c_str());
    }
    match_out(result[key], out.is_none() ? nb::borrow(out) : nb::object(out[key]), arrays);
  }
}

/// A call's arguments, and the trace that they choose.
struct TracedCall {
  /// `out` fills `results` and `outputs`. Where it has no array, they hold None and the Spec.
  TracedCall(nb::handle self, const nb::tuple& args, const nb::dict& kwargs, bool runs,
             nb::handle out = Py_None)
      : arguments(args, kwargs, runs, nb::cast<const Function&>(self).constant_floats),
        entry(find_or_trace(self, arguments)),
        traced(*nb::inst_ptr<Traced>(entry)) {
    if (out.is_none()) return;
    const std::vector<Spec>& specs = traced.program().outputs();
    match_out(traced.result, out, arguments.results);
    for (std::size_t i = 0; i < specs.size(); ++i) {
      const nb::handle array = arguments.results[i];
      arguments.outputs.push_back(array.is_none() ? ArrayView::of(specs[i])
                                                  : arguments.view(array, Use::write));
    }
  }

  Arguments arguments;
  nb::object entry;  // which owns `traced`
  const Traced& traced;
};

nb::object take_out(const nb::dict& kwargs) {
  return kwargs.empty() ? nb::none() : kwargs.attr("pop")("out", nb::none());
}

nb::object result_of_call(const Traced& traced, const Arguments& arguments) {
  auto next = arguments.results.begin();
  return map_leaves(traced.result, [&](nb::handle leaf) {
    return leaf.is(Py_Ellipsis) ? *next++ : nb::borrow(leaf);
  });
}

nb::object call_with(const Runner& runner, nb::handle self, const nb::tuple& args,
                     const nb::dict& kwargs) {
  const nb::object out = take_out(kwargs);
  if (Tracing::current() != nullptr) {
    if (!out.is_none()) fail("out= has no meaning inside a traced function: use the result");
    if (const nb::object inlined = nb::getattr(self, "_inlined", nb::none()); !inlined.is_none()) {
      return inlined(*args, **kwargs);  // see _views.py
    }
    // New handles, so that the function's assignments stay its own, as they do outside a trace.
    const nb::object own = map_leaves(nb::make_tuple(args, kwargs), [](nb::handle leaf) {
      return nb::isinstance<PyExpr>(leaf) ? wrap(to_expr(leaf)) : nb::borrow(leaf);
    });
    return nb::cast<const Function&>(self).function(*own[0], **own[1]);
  }

  auto [arguments, entry, traced] = TracedCall(self, args, kwargs, true, out);
  execute(traced.runnable, arguments, runner);
  return result_of_call(traced, arguments);
}

/// Empties `box`, so that the call has the last reference to what only the list held. Its last
/// item is `donated`, and the method `_places` says where the outputs go. See `execute_boxed`.
nb::object call_boxed(nb::handle self, nb::list box) {
  const auto donated = nb::cast<nb::bytes>(box.attr("pop")());
  auto args = nb::steal<nb::tuple>(PyList_AsTuple(box.ptr()));
  const nb::dict none;
  Arguments arguments(args, none, true, false, false);
  const nb::object entry = find_or_trace(self, arguments);
  Traced& traced = *nb::inst_ptr<Traced>(entry);
  if (traced.places.empty()) {
    std::vector<Place> places;
    for (nb::handle place : self.attr("_places")(traced.runnable.attr("outputs"))) {
      places.push_back({place.attr("allocate"), place.attr("reuse"),
                        nb::cast<Strides>(place.attr("strides")),
                        nb::cast<std::optional<int>>(place.attr("updated"))});
    }
    if (traced.places.empty()) traced.places = std::move(places);  // or another thread uses its own
  }
  box.clear();
  args.reset();
  execute_boxed(traced.runnable, arguments, traced.places, {donated.c_str(), donated.size()});
  return result_of_call(traced, arguments);
}

nb::object call_chunked(nb::handle self, const BoundChunker& bound, nb::handle progress,
                        const nb::tuple& args, const nb::dict& kwargs) {
  const Progress report = [&](std::int64_t done, std::int64_t count) {
    if (progress.is_none()) return;
    const Relocked locked;
    progress(done, count);
  };
  const Runner runner = [&](const Program& program, const Arguments& arguments) {
    arguments.library()->refuse_recording();
    const Call call = bound.call_for(arguments);
    const Unlocked unlocked;
    bound.chunker.run(program, call, report);
  };
  return call_with(runner, self, args, kwargs);
}

Chunks explain_chunked(nb::handle self, const BoundChunker& bound, const nb::tuple& args,
                       const nb::dict& kwargs) {
  take_out(kwargs);  // chunks do not depend on it
  const auto [arguments, entry, traced] = TracedCall(self, args, kwargs, false);
  const Call call = bound.call_for(arguments);
  const Unlocked unlocked;
  return bound.chunker.explain(traced.program(), call);
}

/// What a call would run: the Program, its arrays and floats, and the form of its result.
nb::tuple bind(nb::handle self, const nb::args& args) {
  const nb::dict none;
  const auto [arguments, entry, traced] = TracedCall(self, args, none, true);
  return nb::make_tuple(traced.runnable, to_list(arguments.arrays), to_list(arguments.scalars),
                        traced.result);
}

enum class Purpose { explain, precompile, profile };

/// The arguments are only inspected: none is written, and no seed is drawn for them.
template <Purpose purpose>
Report report(nb::handle self, const nb::args& args, nb::kwargs kwargs) {
  const nb::object out = take_out(kwargs);
  const nb::object named = kwargs.attr("pop")("target", nb::none());
  const std::string target = named.is_none() ? "" : nb::str(named).c_str();
  if (purpose == Purpose::profile) detail::refuse_target(target);

  auto [arguments, entry, traced] = TracedCall(self, args, kwargs, false, out);
  const nb::object runnable = with_seed(traced.runnable, arguments);
  const Program& program = nb::inst_ptr<Runnable>(runnable)->program;
  Call call = to_call(arguments);
  const std::vector<bool> wanted = arguments.tracked();
  const bool splits = !wanted.empty() && out.is_none();
  const Library* library = arguments.library();
  TorchAllocator torch_allocator(library != nullptr ? library->torch : nullptr);
  if (purpose == Purpose::profile && !arguments.location().is_cpu()) {
    call.options.stream = library->current_stream(arguments.location());
    if (arguments.is_torch()) call.options.allocator = &torch_allocator;
  }

  const Unlocked unlocked;
  if (purpose == Purpose::profile) {
    return splits ? SplitProgram(program, wanted).profile(call) : program.profile(call);
  }
  if (splits) return SplitProgram(program, wanted).explain(call, target);
  return purpose == Purpose::explain ? program.explain(call, target)
                                     : program.precompile(call, target);
}

}  // namespace

void bind_function(nb::module_& module) {
  const nb::class_<Traced> traced(module, "Traced", collectable<Traced>());
  nb::class_<Function>(module, "Function", collectable<Function>())
      .def("__init__",
           [](Function* self, nb::object function, bool constant_floats) {
             new (self) Function{std::move(function), constant_floats};
           })
      .def("__call__",
           [](nb::handle self, const nb::args& args, const nb::kwargs& kwargs) {
             return call_with(nullptr, self, args, kwargs);
           })
      .def("_call_boxed", call_boxed)
      .def("_bind", bind)
      .def("_run_chunked", call_chunked, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("_explain_chunked", explain_chunked)
      .def("explain", report<Purpose::explain>,
           "The plan for these arguments on `target`, with what the compiler made of each kernel.")
      .def("profile", report<Purpose::profile>,
           "Times each step on the GPU, against its measured ceilings. Changes no array.")
      .def("precompile", report<Purpose::precompile>,
           "Fills the kernel caches, so that the first real call compiles nothing.");

  module.def("is_tracing", [] { return Tracing::current() != nullptr; });
  module.def(
      "map_leaves",
      [](nb::handle replace, nb::handle tree) {
        return map_leaves(tree, [&](nb::handle leaf) { return replace(leaf); });
      },
      nb::arg(), nb::arg().none());
}

}  // namespace warpfuse::python
