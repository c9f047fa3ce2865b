// Bounds on an array's elements that follow from its formula, by interval arithmetic.
#pragma once

#include <limits>

#include "graph/node.hpp"

namespace warpfuse {

/// Both ends are included. It says nothing of NaNs, and an end other than 0 may be off by rounding.
struct ValueRange {
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();
};

ValueRange value_range(const Node& node);

}  // namespace warpfuse
