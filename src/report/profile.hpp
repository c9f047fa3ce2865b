// Times a call without letting it touch anything of the caller's.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "device/device.hpp"
#include "warpfuse/program.hpp"

namespace warpfuse {

/// Standard normal floats from `seed`, zero integers or true bools.
Tensor made_up(const Spec& spec, int seed, Location location, const Options& options);

/// A call with arrays of its own in place of the caller's Specs and outputs. Those lie and overlap
/// as the caller's do, so the plan is the same.
class Rehearsal {
 public:
  /// Waits for the GPU. Refers to its arguments.
  Rehearsal(const Graph& graph, const std::vector<Spec>& outputs, const Call& call);

  /// Leaves the results in the outputs of `call()` that overlap no input.
  Report profile() const;
  Call call() const { return {inputs_, scalars_, outputs_, options_}; }

 private:
  /// Stands in for some bytes of the caller's, among which are outputs.
  struct Mirror {
    std::shared_ptr<void> memory;
    std::byte* copy = nullptr;
    const std::byte* original = nullptr;
    std::size_t bytes = 0;
    bool holds_input = false;
  };
  void mirror_outputs();
  /// Undoes a run that updated inputs in place.
  void restore_inputs() const;

  const Graph& graph_;
  std::vector<ArrayView> inputs_;
  std::span<const double> scalars_;
  std::vector<ArrayView> outputs_;
  Options options_;
  Device* device_ = nullptr;
  Signature signature_;
  bool made_up_inputs_ = false;
  std::vector<Mirror> mirrors_;
  std::vector<std::shared_ptr<void>> made_;
};

}  // namespace warpfuse
