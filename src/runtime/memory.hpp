#pragma once

#include <cstddef>
#include <memory>

#include "warpfuse/tensor.hpp"

namespace warpfuse {

/// Aligned memory for work queued on `options.stream`, from the caller's allocator if there is one.
std::shared_ptr<void> allocate(std::size_t bytes, Location location, const Options& options);

}  // namespace warpfuse
