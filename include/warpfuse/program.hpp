// The untyped layer under `jit`, for bindings and for callers that keep their own traces.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "warpfuse/expr.hpp"
#include "warpfuse/report.hpp"
#include "warpfuse/tensor.hpp"

namespace warpfuse {

struct Graph;
class Keeper;
class Split;

/// The run-time arguments of one call.
struct Call {
  std::span<const ArrayView> inputs = {};
  std::span<const double> scalars = {};
  /// Where nothing runs, none at all stands for fresh row-major arrays.
  std::span<const ArrayView> outputs = {};
  Options options = {};

  /// Where the arrays lie, or else `options.location`. Throws if they disagree.
  std::optional<Location> location() const;
};

/// One plan, loaded, with a workspace of its own.
class PreparedProgram {
 public:
  /// Never compiles, loads or allocates. Throws unless the arrays lie as prepared. Launches that
  /// need the workspace take turns, whatever their threads and streams. Replays of a CUDA graph
  /// cannot, so a launch that is captured gives the graph a workspace of its own.
  void launch(const Call& call) const;

 private:
  friend class Program;
  struct State;
  std::shared_ptr<State> state_;
};

/// One traced graph, with a bounded cache of its plans. A cheap handle, which any thread may use.
class Program {
 public:
  const std::vector<Spec>& inputs() const;
  const std::vector<Spec>& outputs() const;
  int scalar_count() const;
  /// Opaque outside the library.
  const Graph& graph() const;

  /// Checks the arguments, then runs on the CPU or queues the work on `call.options.stream`.
  /// A Keeper, which is opaque outside the library, makes the outputs that are only Specs.
  void run(const Call& call, Keeper* keeper = nullptr) const;

  /// Plans and compiles for a named target, starting no CUDA. With no name, the target is the
  /// arrays' GPU, or else the current one, or else "h100".
  Report explain(const Call& call, std::string_view target = {}) const;
  /// The same, for its effect on the kernel caches. With no name, there must be a GPU.
  Report precompile(const Call& call, std::string_view target = {}) const;
  /// Times each step on the GPU, and waits for it. Writes none of the call's arrays and draws none
  /// of the caller's random numbers. Specs become normal floats, zero integers and true bools.
  Report profile(const Call& call) const;
  /// With only Specs and no `options.location`, prepares for `default_location()`.
  PreparedProgram prepare(const Call& call) const;

  /// Whether it draws random numbers with no seed of their own.
  bool draws() const;
  /// The same program, but that their seed is one more input: an int64 with no axes.
  Program seeded() const;

 private:
  friend class Trace;
  friend class PreparedProgram;
  friend class SplitProgram;
  struct State;
  explicit Program(Graph graph);
  std::shared_ptr<State> state_;
};

/// A Program as a forward pass and a later backward pass, for a framework that keeps the tape.
class SplitProgram {
 public:
  /// `wanted` says which inputs need gradients.
  SplitProgram(const Program& program, const std::vector<bool>& wanted);

  /// Its outputs are the program's, and then the other values that the backward pass keeps.
  const Program& forward() const { return forward_; }
  /// Which of those outputs a gradient can flow back from.
  const std::vector<bool>& differentiable() const;
  /// What the backward pass takes first: places among `forward()`'s inputs and then its outputs.
  const std::vector<int>& saved() const;

  struct Backward {
    Program program;          // of the saved arrays, the cotangents, and the same scalars
    std::vector<int> inputs;  // whose gradients its outputs are
  };
  /// For a cotangent of each output that is `given`.
  Backward backward(const std::vector<bool>& given) const;

  /// Both passes, and what is kept between them. `call` has no outputs.
  Report explain(const Call& call, std::string_view target = {}) const;
  /// The same, measured. The cotangents are random.
  Report profile(const Call& call) const;

 private:
  /// Adds what is kept, and the report that `of` gives for the backward pass of this forward call.
  Report with_backward(Report report, const Call& call,
                       const std::function<Report(const Program&, const Call&)>& of) const;

  std::shared_ptr<const Split> split_;
  Program forward_;
  std::size_t own_outputs_;
};

namespace dist {
struct Partner;
}

/// Makes the arguments of a function being traced, in any order and at any time before `finish`.
class Trace {
 public:
  Trace();
  Trace(const Trace&) = delete;
  ~Trace();

  /// The next of `Call::inputs`.
  Expr input(const Spec& spec);
  /// The next of `Call::scalars`, as a weak float.
  Expr scalar();
  /// Throws if an output depends on an argument of another trace.
  Program finish(const std::vector<Expr>& outputs) const;

 private:
  std::vector<NodePtr> inputs_;
  std::vector<NodePtr> scalars_;
  std::vector<dist::Partner> partners_;
  std::vector<dist::Partner>* outer_partners_;
};

}  // namespace warpfuse
