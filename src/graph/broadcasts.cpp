#include "graph/broadcasts.hpp"

#include <algorithm>

namespace warpfuse {
namespace {

void append(Broadcast& pattern, AxisRun run) {
  if (run.length == 1) return;
  if (!pattern.empty() && pattern.back().repeats == run.repeats) {
    pattern.back().length *= run.length;
  } else {
    pattern.push_back(run);
  }
}

}  // namespace

Broadcast pattern_of(const std::vector<AxisRun>& runs) {
  Broadcast pattern;
  for (const AxisRun& run : runs) append(pattern, run);
  return pattern;
}

Broadcast identity_pattern(std::int64_t size) { return pattern_of({{size, false}}); }

Broadcast reduce_pattern(const Node& reduce) {
  const Shape& full = reduce.operands[0]->shape;
  Broadcast pattern;
  for (std::size_t axis = 0; axis < full.size(); ++axis) {
    append(pattern, {full[axis], reduce.shape[axis] == 1});
  }
  return pattern;
}

std::optional<Broadcast> broadcast_pattern(const Node& view) {
  const Shape& source = view.operands[0]->shape;
  std::vector<bool> repeats(view.shape.size(), true);
  int previous = -1;
  for (std::size_t axis = 0; axis < source.size(); ++axis) {
    if (source[axis] == 1) continue;
    const AxisSource& from = view.as<kind::View>()->axes[axis];
    if (from.axis <= previous || from.step != 1 || view.shape[from.axis] != source[axis]) {
      return std::nullopt;
    }
    previous = from.axis;
    repeats[from.axis] = false;
  }
  Broadcast pattern;
  for (std::size_t axis = 0; axis < repeats.size(); ++axis) {
    append(pattern, {view.shape[axis], repeats[axis]});
  }
  return pattern;
}

std::optional<Broadcast> compose(const Broadcast& outer, const Broadcast& inner) {
  Broadcast pattern;
  auto next = inner.begin();
  AxisRun pending;  // what is left of an inner run
  for (AxisRun run : outer) {
    if (run.repeats) append(pattern, run);
    while (!run.repeats && run.length > 1) {
      if (pending.length == 1) pending = *next++;
      const std::int64_t shared = std::min(run.length, pending.length);
      if (run.length % shared != 0 || pending.length % shared != 0) return std::nullopt;
      append(pattern, {shared, pending.repeats});
      run.length /= shared;
      pending.length /= shared;
    }
  }
  return pattern;
}

std::int64_t larger_size(const Broadcast& pattern) {
  std::int64_t size = 1;
  for (const AxisRun& run : pattern) size *= run.length;
  return size;
}

std::int64_t smaller_size(const Broadcast& pattern) {
  std::int64_t size = 1;
  for (const AxisRun& run : pattern) size *= run.repeats ? 1 : run.length;
  return size;
}

}  // namespace warpfuse
