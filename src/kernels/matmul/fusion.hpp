// What may join a group of the matmul family.
#pragma once

#include "kernels/family.hpp"

namespace warpfuse {

std::string_view epilogue_refusal(const Group& group, const Joiner& root, const Gpu& gpu);
bool can_pair(const Group& group, const Node& product, const Spread& space,
              const std::function<Buffer(const Node*)>& planned);

}  // namespace warpfuse
