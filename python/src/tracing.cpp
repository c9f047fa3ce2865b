#include "tracing.hpp"

#include <fmt/ranges.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "arrays.hpp"
#include "math/promotion.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse::python {
namespace {

thread_local Tracing* current_tracing = nullptr;
constexpr nb::call_guard<AtUsersLine> at_users_line;

Expr list_to_expr(nb::handle list, std::optional<DType> dtype, int depth) {
  if (depth > max_rank) fail("lists are nested deeper than the limit of {} axes", max_rank);
  std::vector<Expr> items;
  for (nb::handle item : list) {
    items.push_back(is_list_or_tuple(item) ? list_to_expr(item, dtype, depth + 1) : to_expr(item));
  }
  const bool scalars = std::ranges::all_of(items, [](const Expr& x) { return x.ndim() == 0; });
  return scalars ? asarray(items, dtype) : stack(items);
}

Index to_index(nb::handle entry) {
  if (entry.is_none()) return newaxis;
  if (entry.is(Py_Ellipsis)) return ellipsis;
  if (PySlice_Check(entry.ptr())) {
    const auto bound = [&](const char* name) -> std::optional<std::int64_t> {
      const nb::object value = entry.attr(name);
      return value.is_none() ? std::nullopt : std::optional(to_integer(value));
    };
    return Slice{bound("start"), bound("stop"), bound("step").value_or(1)};
  }
  const nb::object number = unwrap_scalar(entry);
  if (PyLong_Check(number.ptr()) && !PyBool_Check(number.ptr())) return to_integer(number);
  if (is_list_or_tuple(entry) && nb::len(entry) == 0) return zeros({0}, int64);
  return to_expr(entry);
}

At select(const Expr& array, nb::handle index) {
  std::vector<Index> indices;
  if (PyTuple_Check(index.ptr())) {
    for (nb::handle entry : index) indices.push_back(to_index(entry));
  } else {
    indices.push_back(to_index(index));
  }
  return array.at(std::move(indices));
}

void assign(PyExpr& target, Expr value) {
  if (!target.value) {
    fail("cannot assign to a captured array: return the new value, and pass the array as out=");
  }
  target.value = std::move(value);
}

using Binary = Expr (*)(const Expr&, const Expr&);

/// `x += y` keeps the shape and type of x, as the standard asks.
nb::object in_place(nb::handle self, nb::handle other, Binary function, const char* symbol) {
  auto& target = nb::cast<PyExpr&>(self);
  const Expr operand = to_expr(other);
  const Expr old = assignment_target(target.get(), operand);
  const Expr result = function(old, operand);
  if (old.is_weak()) return wrap(result);  // a float argument, which is immutable in Python too
  if (result.shape() != old.shape() || is_float(result.dtype()) != is_float(old.dtype()) ||
      is_integer(result.dtype()) != is_integer(old.dtype())) {
    fail("{}=: a result of {}{} does not fit in {}{}", symbol, name(result.dtype()), result.shape(),
         name(old.dtype()), old.shape());
  }
  assign(target, result.dtype() == old.dtype() ? result : astype(result, old.dtype()));
  if (target.view.is_valid()) target.view.attr("assign")(nb::ellipsis());
  if (old.ndim() == 0) return nb::module_::import_("warpfuse._views").attr("successor")(self);
  return nb::borrow(self);
}

void bind_operators(nb::class_<PyExpr>& type) {
  struct Operator {
    std::string name;
    Binary function;
    const char* symbol = nullptr;  // none for comparisons, which Python reflects by itself
  };
  const Operator operators[] = {
      {"add", add, "+"},
      {"sub", subtract, "-"},
      {"mul", multiply, "*"},
      {"truediv", divide, "/"},
      {"floordiv", floor_divide, "//"},
      {"mod", remainder, "%"},
      {"pow", pow, "**"},
      {"matmul", matmul, "@"},
      {"and", bitwise_and, "&"},
      {"or", bitwise_or, "|"},
      {"xor", bitwise_xor, "^"},
      {"lshift", bitwise_left_shift, "<<"},
      {"rshift", bitwise_right_shift, ">>"},
      {"eq", equal},
      {"ne", not_equal},
      {"lt", less},
      {"le", less_equal},
      {"gt", greater},
      {"ge", greater_equal},
  };
  for (const Operator& row : operators) {
    const auto def = [&](const char* prefix, auto method) {
      type.def(fmt::format("__{}{}__", prefix, row.name).c_str(), method, nb::arg().none(),
               at_users_line);
    };
    const Binary function = row.function;
    def("", [=, is_reflected = row.symbol != nullptr](const PyExpr& a, nb::handle b) -> nb::object {
      // A `masks.Combinable` has operators of its own.
      if (is_reflected && PyTuple_Check(b.ptr()) && PyCallable_Check(b.ptr()))
        return nb::not_implemented();
      return wrap(function(a.get(), to_expr(b)));
    });
    if (row.symbol == nullptr) continue;
    def("r", [=](const PyExpr& b, nb::handle a) { return wrap(function(to_expr(a), b.get())); });
    def("i", [=, symbol = row.symbol](nb::handle a, nb::handle b) {
      return in_place(a, b, function, symbol);
    });
  }
  const UnaryFunction unary[] = {{"__neg__", negative},
                                 {"__pos__", positive},
                                 {"__abs__", abs},
                                 {"__invert__", bitwise_invert}};
  for (const UnaryFunction& row : unary) {
    type.def(
        row.name, [call = row.call](const PyExpr& x) { return wrap(call(x.get())); },
        at_users_line);
  }
}

std::string describe(const PyExpr& x) {
  if (!x.value) return fmt::format("Expr(a captured {})", class_name(x.captured_array));
  return fmt::format("Expr({}{})", name(x.value->dtype()), x.value->shape());
}

/// What `x.at` gives.
struct Indexer {
  PyExpr array;
};

/// What `x.at[index]` gives.
struct Selection {
  At at;
  nb::object view, index;

  /// Fails if the elements that `check` of `View` looks at have missed an assignment.
  const At& checked(const char* check) const {
    if (view.is_valid()) view.attr(check)(index);
    return at;
  }
};

void bind_at(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Indexer>(module, "Indexer")
      .def(
          "__getitem__",
          [](const Indexer& self, nb::handle index) {
            return Selection{select(self.array.unchecked(), index), self.array.view,
                             nb::borrow(index)};
          },
          nb::arg().none());

  const auto to_mode = [](nb::handle mode) {
    return mode.is_none() ? IndexMode::raise : index_mode(nb::str(mode).c_str());
  };
  nb::class_<Selection> at(module, "At");
  at.def(
      "get",
      [=](const Selection& self, nb::handle mode, nb::handle fill) {
        return wrap(
            self.checked("check_inside")
                .get(to_mode(mode), fill.is_none() ? std::nullopt : std::optional(to_expr(fill))));
      },
      nb::kw_only(), "mode"_a = nb::none(), "fill_value"_a = nb::none(), at_users_line);
  struct Update {
    const char* name;
    decltype(&At::set) method;
    const char* check;
  };
  for (const Update& row :
       {Update{"set", &At::set, "check_outside"}, Update{"add", &At::add, "check"}}) {
    at.def(
        row.name,
        [=](const Selection& self, nb::handle values, nb::handle mode, bool unique) {
          return wrap(
              (self.checked(row.check).*row.method)(to_expr(values), to_mode(mode), unique));
        },
        "values"_a, nb::kw_only(), "mode"_a = nb::none(), "unique_indices"_a = false,
        at_users_line);
  }
}

}  // namespace

Tracing::Tracing() : as_current_(current_tracing, this) {}
Tracing* Tracing::current() { return current_tracing; }

void Tracing::allow(nb::handle array) {
  allowed_.try_emplace(array.ptr(), Allowed{nb::borrow(array), std::nullopt});
}

Expr Tracing::capture(nb::handle array) {
  const auto found = allowed_.find(array.ptr());
  if (found == allowed_.end()) {
    fail(
        "the traced function uses a {} that it computed outside Warpfuse, or that no variable, "
        "attribute or item of its own holds, so later calls would see a stale copy: pass it as an "
        "argument, or compute it from warpfuse.asarray(...)",
        class_name(array));
  }
  std::optional<Expr>& input = found->second.input;
  if (!input) {
    Views views;
    const ArrayView view = views.of(array, *library_of(array), Use::inspect);
    input = trace.input(spec({view.shape.begin(), view.shape.end()}, view.dtype));
    captured.append(array);
  }
  return *input;
}

Expr PyExpr::get() const {
  if (view.is_valid()) view.attr("check")();
  return unchecked();
}

Expr PyExpr::unchecked() const { return value ? *value : to_expr(captured_array); }

nb::object wrap(Expr value) { return nb::cast(PyExpr{std::move(value)}); }

bool is_list_or_tuple(nb::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

Expr to_expr(nb::handle object, std::optional<DType> list_dtype) {
  if (nb::isinstance<PyExpr>(object)) return nb::inst_ptr<PyExpr>(object)->get();
  if (is_list_or_tuple(object)) return list_to_expr(object, list_dtype, 1);
  if (library_of(object) != nullptr) {
    if (current_tracing == nullptr) fail("an Expr was used outside the function that traced it");
    return current_tracing->capture(object);
  }
  const nb::object number = unwrap_scalar(object);
  if (PyBool_Check(number.ptr())) return number.is(Py_True);
  if (PyLong_Check(number.ptr())) return to_integer(number);
  if (PyFloat_Check(number.ptr())) return PyFloat_AS_DOUBLE(number.ptr());
  fail("expected an array or a number, not {}", class_name(object));
}

std::int64_t to_integer(nb::handle object) {
  if (nb::isinstance<PyExpr>(object)) {
    fail(
        "expected an integer that is known while tracing, not {}: arrays and floats are run-time "
        "values",
        describe(*nb::inst_ptr<PyExpr>(object)));
  }
  // An array may have __index__, but its value would go stale.
  if (!PyIndex_Check(object.ptr()) || library_of(object) != nullptr) {
    fail("expected an integer, not {}", class_name(object));
  }
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (overflow != 0) fail("{} does not fit in 64 bits", nb::repr(object).c_str());
  if (PyErr_Occurred()) nb::raise_python_error();
  return value;
}

DType to_dtype(nb::handle object) {
  if (nb::isinstance(object, nb::type<DType>())) return nb::cast<DType>(object);
  return nb::cast<DType>(nb::module_::import_("warpfuse._libraries").attr("to_dtype")(object));
}

Shape to_shape(nb::handle object) {
  if (!is_list_or_tuple(object) && !PyRange_Check(object.ptr())) return {to_integer(object)};
  Shape shape;
  for (nb::handle length : object) shape.push_back(to_integer(length));
  return shape;
}

void bind_expr(nb::module_& module) {
  nb::class_<PyExpr> type(module, "Expr", "An array inside a traced function.");
  type.def_prop_ro("shape",
                   [](const PyExpr& x) { return nb::tuple(nb::cast(x.unchecked().shape())); })
      .def_prop_ro("dtype", [](const PyExpr& x) { return x.unchecked().dtype(); })
      .def_prop_ro("ndim", [](const PyExpr& x) { return x.unchecked().ndim(); })
      .def_prop_ro("size", [](const PyExpr& x) { return x.unchecked().size(); })
      .def_prop_ro("at", [](const PyExpr& x) { return Indexer{x}; })
      .def("__repr__", describe)
      // The rest is for _views.py, and does not ask whether the array has missed an assignment.
      .def_prop_rw(
          "_view", [](const PyExpr& x) { return x.view.is_valid() ? x.view : nb::none(); },
          [](PyExpr& x, nb::object view) { x.view = std::move(view); })
      .def_prop_ro("_node",
                   [](const PyExpr& x) {
                     return reinterpret_cast<std::uintptr_t>(x.unchecked().raw_node().get());
                   })
      .def("_unchecked", [](const PyExpr& x) { return wrap(x.unchecked()); })
      .def(
          "_transposed", [](const PyExpr& x) { return wrap(x.unchecked().T()); }, at_users_line)
      .def(
          "_get",
          [](const PyExpr& x, nb::handle index) {
            return wrap(select(x.unchecked(), index).get());
          },
          nb::arg().none(), at_users_line)
      .def(
          "_set",
          [](PyExpr& x, nb::handle index, nb::handle values) {
            assign(x, select(x.unchecked(), index).set(to_expr(values)));
          },
          nb::arg().none(), nb::arg().none(), at_users_line);
  bind_operators(type);
  bind_at(module);

  module.def("capture", [](nb::handle array) {
    if (current_tracing == nullptr) fail("no function is being traced");
    current_tracing->allow(array);
    return PyExpr{.captured_array = nb::borrow(array)};
  });
  module.def(
      "is_array", [](nb::handle object) { return library_of(object) != nullptr; },
      nb::arg().none());
}

}  // namespace warpfuse::python
