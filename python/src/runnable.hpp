// Runs a Program on Python's arrays: allocates its results, and tells autograd where that applies.
#pragma once

#include "arguments.hpp"
#include "warpfuse/chunked.hpp"

namespace warpfuse::python {

/// `_core.Program`.
struct Runnable {
  explicit Runnable(Program traced) : program(std::move(traced)), draws(program.draws()) {}

  Program program;
  bool draws;
  nb::object seeded;               // the same with a seed as its last input, once PyTorch needs it
  nb::object splits = nb::dict();  // for _split.py

  // A function for each output that allocates it, as the last call needed them.
  nb::object allocators;
  const Library* library = nullptr;
  std::optional<Location> location;  // none for the meta device
};

/// With the options in force.
Call to_call(const Arguments& arguments);

/// On PyTorch's tensors, random numbers come from PyTorch's generator, which its checkpointing and
/// its CUDA graphs know how to rewind and advance. Returns what to run, and adds its seed.
nb::object with_seed(nb::handle runnable, Arguments& arguments);

/// Runs a call in place of `Program::run`. Autograd cannot follow it.
using Runner = std::function<void(const Program&, const Arguments&)>;

/// Leaves an array for each output in `arguments.results`, which may hold the caller's `out=`.
void execute(nb::handle runnable, Arguments& arguments, const Runner& runner = nullptr);

/// Where an output of `execute_boxed` lies. See `Place` in torch/_segments.py.
struct Place {
  nb::object allocate, reuse;
  Strides strides;
  std::optional<int> updated;
};

/// For the back end of `torch.compile`. It lets go of each input after the last step that reads it,
/// and makes each output before the first that writes it. `donated` has a byte for each input,
/// which is nonzero if that may be overwritten. Autograd does not follow.
void execute_boxed(nb::handle runnable, Arguments& arguments, std::span<const Place> places,
                   std::string_view donated);

/// `_core.Chunker`.
struct BoundChunker {
  Chunker chunker;
  std::optional<Location> location;

  Call call_for(const Arguments& arguments) const {
    Call call = to_call(arguments);
    call.options.location = location;
    return call;
  }
};

nb::list to_list(const auto& values) {
  nb::list list;
  for (const auto& value : values) list.append(value);
  return list;
}

}  // namespace warpfuse::python
