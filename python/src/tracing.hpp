// Python's side of a trace: its Expr objects, and the arrays that the function captures.
#pragma once

#include <optional>
#include <unordered_map>

#include "module.hpp"
#include "origins.hpp"
#include "support.hpp"
#include "warpfuse/program.hpp"

namespace warpfuse::python {

/// The trace that the calling thread is recording, for as long as this object lives.
class Tracing {
 public:
  Tracing();

  /// Null outside a traced function.
  static Tracing* current();

  /// Says that guards watch the way from the function to this array, so it cannot go stale.
  void allow(nb::handle array);
  /// The input for an allowed array. Its first use adds it to `captured`.
  Expr capture(nb::handle array);

  Trace trace;
  nb::list captured;
  Lines lines;

 private:
  struct Allowed {
    nb::object array;
    std::optional<Expr> input;
  };
  std::unordered_map<PyObject*, Allowed> allowed_;
  ScopedValue<Tracing*> as_current_;
};

/// `warpfuse.Expr`. Assignment changes the handle, so every name for it sees the new value.
struct PyExpr {
  std::optional<Expr> value;
  nb::object captured_array;  // in place of a value; it becomes an input only if it is used
  nb::object view;            // a `View` of _views.py, once NumPy would share the array's memory

  /// Fails if the array has missed an assignment.
  Expr get() const;
  Expr unchecked() const;
};

nb::object wrap(Expr value);
/// From an Expr, a number, nested lists of them, or a captured array.
Expr to_expr(nb::handle object, std::optional<DType> list_dtype = std::nullopt);
std::int64_t to_integer(nb::handle object);
/// Also from other libraries' types, and from names.
DType to_dtype(nb::handle object);
/// From one integer or a sequence of them.
Shape to_shape(nb::handle object);
bool is_list_or_tuple(nb::handle object);

}  // namespace warpfuse::python
