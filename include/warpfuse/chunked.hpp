// `chunked`: runs a function on the GPU over host arrays that do not fit in it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "warpfuse/jit.hpp"

namespace warpfuse {

/// Hears, on the calling thread, how many of the chunks are done. It may throw to stop the call.
using Progress = std::function<void(std::int64_t done, std::int64_t count)>;

struct ChunkOptions {
  int axis = 0;  // of the first array
  /// In bytes, for all that a call holds on the GPU. By default, half of that GPU's memory.
  std::optional<std::int64_t> memory_cap = std::nullopt;
  Progress progress = nullptr;
};

/// How a call is split.
struct Chunks {
  std::int64_t count = 0;
  std::int64_t length = 0;  // in slices of the first array
  std::int64_t halo = 0;    // the slices that a chunk reads around those, both sides together
  std::int64_t programs = 0;
  std::int64_t device_bytes = 0;
  std::int64_t uploaded_bytes = 0;
};

/// The untyped layer under `chunked`, with a bounded cache. A cheap handle, for any thread.
class Chunker {
 public:
  Chunker(int axis, std::optional<std::int64_t> memory_cap);

  /// The arrays lie on the host. The work is done at `call.options.location`, or else at
  /// `default_location()`, on streams of its own, and is complete when this returns.
  void run(const Program& program, const Call& call, const Progress& progress = nullptr) const;
  /// Compiles and runs nothing, and refuses the same functions and caps.
  Chunks explain(const Program& program, const Call& call) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

namespace detail {
/// Runs into the caller's outputs, or else into fresh ones on the host, and returns them.
std::vector<Tensor> run(const Chunker& chunker, const Program& program, Arguments& arguments,
                        const Progress& progress);
}  // namespace detail

/// What `chunked` returns. It takes the arguments that a `Jitted` does.
template <class Function>
class Chunked {
 public:
  Chunked(Function function, ChunkOptions options)
      : jitted_(std::move(function)),
        chunker_(options.axis, options.memory_cap),
        progress_(std::move(options.progress)) {}

  template <class... Args>
  auto operator()(const Args&... args) const {
    detail::Arguments arguments(args...);
    const auto traced = jitted_.trace(arguments, args...);
    std::vector<Tensor> outputs = detail::run(chunker_, traced->program, arguments, progress_);
    detail::OutputReader reader{outputs.data(), traced->lengths.data()};
    return detail::Result<decltype(jitted_.apply(std::declval<Trace&>(), args...))>::build(reader);
  }

  template <class... Args>
  Chunks explain(const Args&... args) const {
    const detail::Arguments arguments(args...);
    detail::refuse_target(arguments.target());
    return chunker_.explain(jitted_.trace(arguments, args...)->program, arguments.call());
  }

 private:
  Jitted<Function> jitted_;
  Chunker chunker_;
  Progress progress_;
};

template <class Function>
Chunked<Function> chunked(Function function, ChunkOptions options = {}) {
  return {std::move(function), std::move(options)};
}

}  // namespace warpfuse
