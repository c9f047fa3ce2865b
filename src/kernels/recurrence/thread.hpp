// What one thread of a loop's kernel does, and the source that the loop's skeletons share.
#pragma once

#include "kernels/family.hpp"
#include "lower/code.hpp"

namespace warpfuse {

/// Of a thread's 255, for what it holds and has loaded ahead. Its arithmetic takes the rest.
constexpr int register_budget = 160;

/// Instructions are those of each step, for one element of a pack.
struct LoopThread {
  Body body;
  bool reverse = false;
  std::vector<ValueId> states, next;  // and what each is in the next step
  std::vector<ValueId> carried;       // states, and what is the same in every step
  std::vector<ValueId> loads;         // of each step
  std::vector<ValueId> common;        // what the skeleton puts in the row for each step
  int work = 0;
  int serial_work = 0;  // what the next states need, once the loads are there

  LoopThread(Body arranged, bool reverse, std::vector<ValueId> supplied = {});

  std::int64_t count() const { return body.axes.back().length; }
  std::int64_t blocks_of_state() const { return body.points(~body.reduced_axes()); }
  int registers_for(const std::vector<ValueId>& values, int pack_size) const;
  /// The clocks that the whole GPU needs for its bytes, and for so many instructions a step.
  /// A warp's threads lie along the packs, or else `along_time`.
  double throughput_clocks(double instructions, const Gpu& gpu, bool along_time = false) const;

  /// All that `RecurrenceBody` in steps.cuh asks for.
  Source source(int pack_size, int depth, int threads) const;
  /// The start of one more function of a step's `at`, `in` and `row`.
  Code step_code(Source& source) const;
};

/// A function of this name that visits these values of a `Row`, one by one.
void print_visitor(Source& source, std::string_view name, const std::vector<ValueId>& values);
/// And one that prefetches each sector of those loads whose places need no data.
void print_prefetch(Source& source, std::string_view name, const std::vector<ValueId>& values);

/// None unless a row of packs has many values in common. See broadcast.cuh.
std::optional<Choice> broadcast_choice(const LoopThread& plain, const Gpu& gpu);
/// None unless the step is affine in a few states. See parallel_scan.cuh.
std::optional<Choice> parallel_scan_choice(LoopThread thread, const Task& task);

}  // namespace warpfuse
