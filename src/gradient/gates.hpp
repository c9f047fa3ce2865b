// A loop's backward step is traced once, so it also sweeps from states whose cotangent is zero only
// because nothing uses them in that step. Such a zero must not meet an infinite slope.
#pragma once

#include <unordered_map>

#include "gradient/reverse.hpp"

namespace warpfuse {

/// For each node that a cotangent can reach: a bool with no axes that says whether one does, or
/// null if one always does.
using Conditions = std::unordered_map<const Node*, NodePtr>;

/// A cotangent also reaches the node `when` that holds.
void add_condition(Conditions& conditions, const Node& node, const NodePtr& when);
/// Whether its gradient only moves and adds cotangents, so that zeros stay zeros.
bool keeps_zeros(const Node& node);

/// Those of all nodes in `order`, from those of the `outputs`.
Conditions flow_conditions(const Nodes& outputs, const Nodes& conditions, const Nodes& order);

/// Whether a cotangent that has a condition meets a slope on its way to an `active` node.
bool meets_slopes(const Nodes& order, const Conditions& conditions, const NodeSet& active);

}  // namespace warpfuse
