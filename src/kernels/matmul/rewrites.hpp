// The matmul family's passes over a graph.
#pragma once

#include "step/step.hpp"

namespace warpfuse {

std::vector<NodePtr> expand_products(const std::vector<NodePtr>& outputs,
                                     const Signature& signature, const Gpu& gpu);
/// Brings more of the graph within reach of an epilogue.
std::vector<NodePtr> rewrite_for_epilogues(const std::vector<NodePtr>& outputs,
                                           const Signature& signature, const Gpu& gpu);

}  // namespace warpfuse
