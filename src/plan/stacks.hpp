#pragma once

#include "step/layout.hpp"

namespace warpfuse {

/// An output as the arrays to write. That is the output itself, unless it is a stack of a few slabs
/// that share work, as a lattice's populations do. One thread then makes a point of every slab.
std::vector<std::pair<NodePtr, Buffer>> slabs_of(const NodePtr& output, const Buffer& buffer);

}  // namespace warpfuse
