// A loop over tokens that is linear attention becomes that function, where it means the same.
#pragma once

#include <optional>

#include "graph/node.hpp"

namespace warpfuse::nn {

/// In place of a loop's `results`: its one state, and its records.
std::optional<Nodes> as_linear_attention(const Nodes& results);

}  // namespace warpfuse::nn
