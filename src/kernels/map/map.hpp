// The map family: any body without a reduction.
#pragma once

#include <optional>

#include "kernels/family.hpp"

namespace warpfuse {

std::vector<Step> batch_maps(std::vector<Step> steps, const Signature& signature,
                             const Slots& slots);

bool add_rider(const Step& rider, Step& host);

/// A kernel of tiles, if some of the body's arrays are contiguous along one axis and some along
/// another.
std::optional<KernelCall> transposing_kernel(Body body);

}  // namespace warpfuse
