// Nodes that only arrange elements, built in canonical form. Arguments are taken to be valid.
//
// - A view or reshape of a Constant is a Constant, and one that changes nothing is its operand.
// - A View's operand is never a View, and a Reshape's is never a Reshape.
// - Adding or dropping axes of length 1 is a Reshape, unless a neighbouring View can absorb it.
// - An AxisSource never names an axis of length 1.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/node.hpp"

namespace warpfuse {

using AxisMap = std::vector<AxisSource>;

/// Each axis read along the same axis of the result.
AxisMap identity_axes(std::size_t rank);
/// The same coordinates over `shape`, with no axis of length 1 named.
AxisMap without_unit_axes(AxisMap axes, const Shape& shape);

/// Whether `axes` reads every axis of `source` but the last as it is.
bool keeps_rows(const AxisMap& axes, const Shape& source);

/// Whether the node is a view that only permutes and broadcasts.
bool keeps_axes(const Node& node);

/// Whether the node is a view whose rows are its operand's columns.
bool transposes(const Node& node);

/// A number of either kind as a value of `dtype`, which must hold it if it is an integer type.
NodePtr constant(Number value, DType dtype, Shape shape = {});
NodePtr view(const NodePtr& x, const Shape& shape, AxisMap axes);
NodePtr reshape(const NodePtr& x, const Shape& shape);
/// The node in canonical form, after it has been given another operand.
NodePtr with_views_merged(const NodePtr& node);
NodePtr broadcast(const NodePtr& x, const Shape& shape);
/// `count` elements along one axis.
NodePtr slice(const NodePtr& x, int axis, std::int64_t start, std::int64_t count,
              std::int64_t step = 1);
/// Takes any number of parts but none.
NodePtr join(Nodes parts, int axis);

}  // namespace warpfuse
