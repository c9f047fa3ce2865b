// What a traced function read from outside its arguments, checked on every call.
#pragma once

#include <span>
#include <vector>

#include "module.hpp"

namespace warpfuse::python {

/// `Guard`s of _walk.py, unpacked.
class Guards {
 public:
  /// The objects among a call's arguments. A guard finds one by its place, and so lets it die.
  using Objects = std::span<const nb::object>;

  void add(nb::handle guard, Objects objects);
  /// With no objects, it checks only the guards that need none.
  bool hold(Objects objects) const;
  static bool holds(nb::handle guard);

  nb::object owned = nb::list();  // all that the guards point to

 private:
  enum class Kind : char { item, attribute, length, members, call, instance };
  struct Guard {
    Kind kind;
    PyObject *holder, *key, *expected;
    Py_ssize_t number = -1;  // a length, or where in its dict or list the item was
    std::size_t place = 0;   // of the holder among the objects, if `holder` is null

    bool holds(PyObject* object) const;
    nb::object read(PyObject* object) const;
  };
  static Guard unpack(nb::handle guard);

  std::vector<Guard> guards_;
};

}  // namespace warpfuse::python
