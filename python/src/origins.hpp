// Which line of the user's code a node comes from.
#pragma once

#include <unordered_map>

#include "graph/node.hpp"
#include "module.hpp"

namespace warpfuse::python {

/// Reads the part of the stack that is deeper than the frame in which it was made.
class Lines {
 public:
  /// Of the innermost frame that is not Warpfuse's own, or null.
  OriginPtr current();

 private:
  struct Code {
    nb::object object;  // held, since its address is a key
    bool is_ours = false;
    std::unordered_map<int, OriginPtr> origins;  // by line
  };
  const PyFrameObject* outermost_ = PyEval_GetFrame();
  std::unordered_map<PyObject*, Code> codes_;
};

/// A call guard for whatever makes nodes.
struct AtUsersLine : OriginScope {
  AtUsersLine();
};

}  // namespace warpfuse::python
