#pragma once

#include "plan/storage.hpp"
#include "step/group.hpp"

namespace warpfuse {

/// The same groups, in an order that keeps fewer bytes alive if one is found.
std::vector<Group> scheduled(std::vector<Group> groups, const Storage& storage,
                             const Signature& signature, const Slots& slots);

}  // namespace warpfuse
