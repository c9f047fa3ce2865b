// Ranks that trace the same calls must end with the same plan of collectives. Shapes alone cannot
// show that: two collectives of one shape may be paired the wrong way round, or have other
// meanings.
#pragma once

#include <string_view>

#include "graph/node.hpp"

namespace warpfuse::dist {

/// Those of the trace that this thread is recording.
std::vector<Partner>*& traced_partners();

/// Adds to the group's history in that trace, and returns the history.
std::uint64_t note_call(const std::shared_ptr<const Ranks>& ranks, std::string_view call);

/// How a call on a group begins: it must be the same function, after as many earlier ones.
std::string describe_call(const Partner& partner);
std::string describe(const kind::Collective& how, const Spec& operand);

}  // namespace warpfuse::dist
