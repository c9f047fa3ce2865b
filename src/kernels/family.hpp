// What the planner asks of a family of kernels. docs/extending.md shows a whole one.
#pragma once

#include <functional>

#include "graph/kernel.hpp"
#include "lower/lower.hpp"
#include "step/workspace.hpp"

namespace warpfuse {

/// From a graph's outputs to those of an equal graph.
using Rewrite = Nodes (*)(const Nodes&, const Signature&, const Gpu&);

/// A root that asks to join a group.
struct Joiner {
  const Node& node;
  const Broadcast& space;
  bool needs_rows = false;        // at every point, it reads a reduction of the group's
  bool returns = false;           // its result is broadcast over the points again
  Broadcast rows;                 // the space of the two together, in memory order
  bool transposes = false;        // between them, they walk large arrays along different axes
  bool interleaves_rows = false;  // but only in that it stores neighbouring rows side by side
};

struct Family;
using Families = std::span<const Family* const>;

/// A group that is to become steps.
struct Task {
  const Group& group;
  const Surroundings& around;
  const Gpu& gpu;
  Workspace& workspace;
  Families families;
  bool deterministic = false;
  int time_steps = 1;  // that a stencil may take
  /// Its arranged body, unless a Kernel or an opaque node leads it.
  std::optional<Body> body;

  /// The buffer of a node that lies in memory, or of a view of one.
  Buffer viewed(const NodePtr& node) const {
    return *view_buffer(node.get(), around.buffer(view_source(node.get())));
  }
  /// Where the group writes this Result, if anything reads it.
  std::optional<Buffer> result(int index) const;
  /// Where its opaque node's operands and results lie: aligned, none on another, and row-major but
  /// for a loop's. An operand that it does not read gets scratch, for the caller to fill.
  std::pair<std::vector<Address>, std::vector<Address>> opaque_arrays() const;
};

/// One way to do a task. The planner takes the cheapest, and of equals the first.
struct Choice {
  double clocks = 0;  // predicted
  std::function<std::vector<Step>()> steps;
};

/// What a Hopper takes to move so many bytes.
constexpr double memory_clocks(double bytes) { return bytes / 2200; }
/// And any GPU to issue so many instructions, over all threads.
inline double arithmetic_clocks(double instructions, const Gpu& gpu) {
  return instructions / (128.0 * gpu.sm_count);
}
/// And a Hopper to start a kernel and drain it.
constexpr double launch_clocks = 7000;

/// Only `choices` is needed.
struct Family {
  /// Turns traced nodes into Kernels or array math, before the graph is simplified.
  Rewrite expand = nullptr;
  /// Brings more of the simplified graph within its reach.
  Rewrite rewrite = nullptr;
  /// Why a root cannot join a group; empty if this family has nothing against that.
  std::string_view (*refusal)(const Group&, const Joiner&, const Gpu&) = nullptr;
  /// Whether a group that one Kernel leads can take a second, for a root over this space.
  bool (*pairs)(const Group&, const Node& second, const Broadcast&,
                const std::function<Buffer(const Node*)>& planned) = nullptr;
  /// None if the task is not for this family.
  std::vector<Choice> (*choices)(const Task&) = nullptr;
  /// Gives several of a finished plan's steps one launch.
  std::vector<Step> (*merge)(std::vector<Step>, const Signature&, const Slots&) = nullptr;
  /// Adds blocks to the launch of `host` that do the work of an independent step, if it can.
  bool (*ride)(const Step& rider, Step& host) = nullptr;
};

Families all_families();
/// Lowers the task's group if it needs a body, and takes the cheapest of `choices` and the
/// families'.
std::vector<Step> cheapest_steps(Task& task, std::vector<Choice> choices = {});

}  // namespace warpfuse
