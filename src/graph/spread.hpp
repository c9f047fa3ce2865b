// How a smaller array is repeated over a larger one, in terms that no reshape changes. A broadcast
// and the reduction that undoes it have equal spreads, which is all that fusing them requires.
#pragma once

#include <compare>
#include <optional>
#include <vector>

#include "graph/node.hpp"

namespace warpfuse {

/// Neighbouring axes of the larger array, merged.
struct Band {
  std::int64_t length = 1;
  bool repeats = false;  // the smaller array has no such axes
  auto operator<=>(const Band&) const = default;
};

/// Bands of the two kinds alternate, and none has length 1.
using Spread = std::vector<Band>;

/// Of any bands, merged.
Spread spread_of(const std::vector<Band>& bands);
/// Nothing repeats.
Spread identity_spread(std::int64_t size);
/// A Reduce's result over its operand.
Spread reduce_spread(const Node& reduce);
/// A View's operand over the view, if the view does nothing but broadcast.
std::optional<Spread> broadcast_spread(const Node& view);
/// `inner`'s smaller array over `outer`'s larger one, if their bands line up.
std::optional<Spread> compose(const Spread& outer, const Spread& inner);

std::int64_t larger_size(const Spread& spread);
std::int64_t smaller_size(const Spread& spread);

}  // namespace warpfuse
