#pragma once

#include <functional>

#include "graph/rounding.hpp"
#include "lower/body.hpp"
#include "plan/group.hpp"
#include "plan/layout.hpp"

namespace warpfuse {

/// What lowering needs to know of the whole plan.
struct Surroundings {
  std::function<const Buffer&(const Node*)> buffer;
  /// Whether two arrays start at one address.
  std::function<bool(Address, Address)> same_memory;
  Slots slots;
  NodeSet rounded;
  NodeSet approximate;  // may use fast instructions
};

/// The group's body, not yet arranged; or none, if all that it would store is already in place.
std::optional<Body> lower(const Group& group, const Surroundings& surroundings);

/// The same over the axes of what it writes, with windows on the arrays that it reads at several
/// places near each point; or none, if there are no such arrays.
std::optional<Body> lower_stencil(const Group& group, const Surroundings& surroundings);

}  // namespace warpfuse
