// How a smaller array is repeated over a larger one, in terms that no reshape changes. A broadcast
// and the reduction that undoes it have equal spreads, which is all that fusing them requires.
#pragma once

#include <compare>
#include <optional>
#include <vector>

#include "graph/node.hpp"

namespace warpfuse {

/// Neighbouring axes of the larger array, merged.
struct AxisRun {
  std::int64_t length = 1;
  bool repeats = false;  // the smaller array has no such axes
  auto operator<=>(const AxisRun&) const = default;
};

/// Runs of the two kinds alternate, and none has length 1.
using Broadcast = std::vector<AxisRun>;

/// Of any runs, merged.
Broadcast pattern_of(const std::vector<AxisRun>& runs);
/// Nothing repeats.
Broadcast identity_pattern(std::int64_t size);
/// A Reduce's result over its operand.
Broadcast reduce_pattern(const Node& reduce);
/// A View's operand over the view, if the view does nothing but broadcast.
std::optional<Broadcast> broadcast_pattern(const Node& view);
/// `inner`'s smaller array over `outer`'s larger one, if their runs line up.
std::optional<Broadcast> compose(const Broadcast& outer, const Broadcast& inner);

std::int64_t larger_size(const Broadcast& pattern);
std::int64_t smaller_size(const Broadcast& pattern);

}  // namespace warpfuse
