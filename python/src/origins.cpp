#include "origins.hpp"

#include <nanobind/stl/string.h>

#include "tracing.hpp"
#include "warpfuse/report.hpp"

namespace warpfuse::python {
namespace {

/// A file's name need not be valid Unicode.
std::string printable(nb::handle text) {
  return nb::bytes(text.attr("encode")("utf-8", "replace")).c_str();
}

bool runs_our_code(nb::handle frame) {
  const nb::object package = frame.attr("f_globals").attr("get")("__name__", "");
  return printable(nb::str(package).attr("partition")(".")[0]) == "warpfuse";
}

}  // namespace

OriginPtr Lines::current() {
  nb::object held = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held.is_valid()) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    if (frame == outermost_) break;
    const nb::object object = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    Code& code = codes_[object.ptr()];
    if (!code.object.is_valid()) code = {object, runs_our_code(held)};
    if (!code.is_ours) {
      const int line = PyFrame_GetLineNumber(frame);
      OriginPtr& origin = code.origins[line];
      if (!origin)
        origin = std::make_shared<Origin>(Origin{"", printable(object.attr("co_filename")), line});
      return origin;
    }
    held = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return nullptr;
}

AtUsersLine::AtUsersLine()
    : OriginScope(Tracing::current() != nullptr ? Tracing::current()->lines.current() : nullptr) {}

void bind_origins(nb::module_& module) {
  module.def("call_at", [](nb::str path, nb::str file, int line, nb::handle function) {
    const Origin origin{printable(path), printable(file), line};
    const OriginScope scope(origin == Origin() ? nullptr : std::make_shared<Origin>(origin));
    return function();
  });
}

}  // namespace warpfuse::python
