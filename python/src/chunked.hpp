#pragma once

#include "runnable.hpp"
#include "warpfuse/chunked.hpp"

namespace warpfuse::python {

/// `_core.Chunker`.
struct BoundChunker {
  Chunker chunker;
  std::optional<Location> location;

  /// `progress` is None or a function.
  void run(const Program& program, const Arguments& arguments, nb::handle progress) const;
  Chunks explain(const Program& program, const Arguments& arguments) const;
};

void bind_chunked(nb::module_& module);

}  // namespace warpfuse::python
