#include "guards.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace warpfuse::python {
namespace {

/// One object, or immutable values that no program tells apart.
bool is_same(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a)) {
    return std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(a)) ==
           std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(b));
  }
  if (PyLong_CheckExact(a) || PyUnicode_CheckExact(a) || PyBytes_CheckExact(a)) {
    return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
  }
  return PyTuple_CheckExact(a) &&
         std::ranges::equal(std::span(PySequence_Fast_ITEMS(a), PyTuple_GET_SIZE(a)),
                            std::span(PySequence_Fast_ITEMS(b), PyTuple_GET_SIZE(b)), is_same);
}

/// The cursor from which PyDict_Next gives this very key, or -1.
Py_ssize_t cursor_of(PyObject* dict, PyObject* key, Py_ssize_t from) {
  PyObject* found = nullptr;
  for (Py_ssize_t next = from; PyDict_Next(dict, &next, &found, nullptr) != 0; from = next) {
    if (found == key) return from;
  }
  return -1;
}

bool has_keys(PyObject* dict, PyObject* keys) {
  if (PyDict_GET_SIZE(dict) != PyTuple_GET_SIZE(keys)) return false;
  PyObject* key = nullptr;
  for (Py_ssize_t cursor = 0, i = 0; PyDict_Next(dict, &cursor, &key, nullptr) != 0; ++i) {
    if (!is_same(key, PyTuple_GET_ITEM(keys, i))) return false;
  }
  return true;
}

int notify(PyObject* observer, PyFrameObject* frame, int event, PyObject* value) {
  if (event != PyTrace_CALL && event != PyTrace_RETURN && event != PyTrace_C_CALL) return 0;
  const nb::object result =
      nb::steal(PyObject_CallFunction(observer, "OiO", frame, event, value ? value : Py_None));
  return result.is_valid() ? 0 : -1;
}

/// Python's own `sys.setprofile` cannot put back a profiler that is written in C, such as cProfile.
nb::object observe(nb::handle observer, nb::handle function) {
  const PyThreadState* thread = PyThreadState_Get();
  const Py_tracefunc profiler = thread->c_profilefunc;
  const nb::object state = nb::borrow(thread->c_profileobj);
  PyEval_SetProfile(notify, observer.ptr());
  nb::object result = nb::steal(PyObject_CallNoArgs(function.ptr()));
  {
    const nb::error_scope keep_error;
    PyEval_SetProfile(profiler, state.ptr());
  }
  if (!result.is_valid()) nb::raise_python_error();
  return result;
}

/// For `gc.callbacks`, where Python code would swallow a Ctrl-C that came during any collection.
void on_full_collection(nb::handle callback, nb::handle phase, nb::handle details) {
  if (nb::cast<int>(details["generation"]) != 2) return;
  try {
    callback(phase);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_KeyboardInterrupt)) throw;
    PyErr_SetInterrupt();
  }
}

}  // namespace

Guards::Guard Guards::unpack(nb::handle guard) {
  const auto field = [&](int i) { return PyTuple_GET_ITEM(guard.ptr(), i); };
  Guard made{static_cast<Kind>(PyLong_AsLong(field(0))), field(1), field(2), field(3)};
  if (made.kind == Kind::item && PyType_Check(made.holder)) {
    made.holder = reinterpret_cast<PyTypeObject*>(made.holder)->tp_dict;
  }
  if (made.kind == Kind::length) made.number = PyLong_AsSsize_t(made.expected);
  return made;
}

void Guards::add(nb::handle guard, Objects objects) {
  Guard made = unpack(guard);
  if (made.kind == Kind::item && PyList_CheckExact(made.holder)) {
    made.number = PyLong_AsSsize_t(made.key);
  } else if (made.kind == Kind::item && PyDict_Check(made.holder)) {
    // A dict's items come in order, so one pass finds them all.
    const Guard* last = guards_.empty() ? nullptr : &guards_.back();
    if (last && last->kind == Kind::item && last->holder == made.holder && last->number >= 0) {
      made.number = cursor_of(made.holder, made.key, last->number);
    }
    if (made.number < 0) made.number = cursor_of(made.holder, made.key, 0);
  }
  made.place = std::ranges::find(objects, made.holder, &nb::object::ptr) - objects.begin();
  if (made.place < objects.size()) made.holder = nullptr;
  for (PyObject* part : {made.holder, made.key, made.expected}) {
    if (part != nullptr) nb::borrow<nb::list>(owned).append(nb::handle(part));
  }
  guards_.push_back(made);
}

/// Null if there is no such value.
nb::object Guards::Guard::read(PyObject* object) const {
  if (kind == Kind::call) return nb::steal(PyObject_CallOneArg(key, object));
  if (kind == Kind::members) return nb::steal(PySequence_Tuple(object));
  if (kind == Kind::attribute) {
    return PyCell_Check(object) ? nb::borrow(PyCell_GET(object))
                                : nb::steal(PyObject_GetAttr(object, key));
  }
  return PyDict_Check(object) ? nb::borrow(PyDict_GetItemWithError(object, key))
                              : nb::steal(PyObject_GetItem(object, key));
}

bool Guards::Guard::holds(PyObject* object) const {
  if (kind == Kind::instance) {
    return reinterpret_cast<PyObject*>(Py_TYPE(object)) == key &&
           (expected == Py_None ||
            nb::steal(PyObject_GenericGetDict(object, nullptr)).is(expected));
  }
  const bool is_dict = PyDict_Check(object);
  if (kind == Kind::length) {
    return number == (is_dict ? PyDict_GET_SIZE(object) : static_cast<Py_ssize_t>(nb::len(object)));
  }
  if (kind == Kind::members && PyDict_CheckExact(object)) return has_keys(object, expected);
  if (number >= 0) {  // an item that has not moved needs no look-up
    Py_ssize_t cursor = number;
    PyObject *found = nullptr, *value = nullptr;
    if (is_dict ? PyDict_Next(object, &cursor, &found, &value) && found == key && value == expected
                : number < PyList_GET_SIZE(object) && PyList_GET_ITEM(object, number) == expected) {
      return true;
    }
  }
  if (const nb::object found = read(object); found.is_valid()) {
    return is_same(found.ptr(), expected);
  }
  if (PyErr_Occurred()) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) nb::raise_python_error();
    PyErr_Clear();
  }
  return expected == Py_NotImplemented;
}

bool Guards::hold(Objects objects) const {
  return std::ranges::all_of(guards_, [&](const Guard& guard) {
    if (guard.holder != nullptr) return guard.holds(guard.holder);
    return objects.empty() || guard.holds(objects[guard.place].ptr());
  });
}

bool Guards::holds(nb::handle guard) {
  const Guard unpacked = unpack(guard);
  return unpacked.holds(unpacked.holder);
}

void bind_guards(nb::module_& module) {
  module.def("holds", Guards::holds, "Whether a `Guard` still holds.");
  module.def("on_full_collection", on_full_collection);
  module.def("observe", observe,
             "Calls the function, and tells the observer of each call and return inside it.");
}

}  // namespace warpfuse::python
