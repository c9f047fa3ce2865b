#pragma once

#include "gradient/reverse.hpp"

namespace warpfuse {

/// What flows back into each operand of an opaque node.
std::vector<Gradient> opaque_gradients(const NodePtr& node, const ResultCotangents& cotangents,
                                       const std::vector<bool>& wanted);

}  // namespace warpfuse
