#pragma once

#include <functional>

#include "graph/rounding.hpp"
#include "lower/body.hpp"
#include "step/group.hpp"
#include "step/layout.hpp"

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
/// By default, it has the axes of the group's space.
std::optional<Body> lower(const Group& group, const Surroundings& surroundings,
                          std::vector<Body::Axis> axes = {});

/// The same with exactly these axes: a view that would split one divides instead.
Body lower_on_axes(const Group& group, const Surroundings& surroundings,
                   const std::vector<Body::Axis>& axes);

/// As `lower`, less the axis of length 2 that its stores are densest along: each point computes
/// both elements. None if there is no such axis.
std::optional<Body> lower_pairs(const Group& group, const Surroundings& surroundings);

/// The same over the axes of what it writes, with windows on the arrays that it reads at several
/// places near each point; or none, if there are no such arrays.
std::optional<Body> lower_stencil(const Group& group, const Surroundings& surroundings);

}  // namespace warpfuse
