// The Kernel nodes of depthwise convolutions.
#pragma once

#include "kernels/family.hpp"
#include "nn/depthwise.hpp"

namespace warpfuse {

/// Turns the Composite nodes into Kernels, whose configuration is their `nn::Depthwise`. That for
/// the weights gives [parts, filters, taps], which a reduction adds up.
Nodes expand_depthwise(const Nodes& outputs, const Signature&, const Gpu& gpu);

/// Takes into a Kernel the zeros that pad its input, and a slice of its result. A causal
/// convolution is written with one or the other.
Nodes fold_margins(const Nodes& outputs, const Signature&, const Gpu& gpu);

}  // namespace warpfuse
