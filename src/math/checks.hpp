// Checks on the arguments of array math. Each takes the name of the operation, for its Error.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "graph/node.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {

/// The axis counted from the front, among `rank` axes.
int checked_axis(std::string_view operation, int axis, int rank);
/// Distinct axes counted from the front, in the order given.
std::vector<int> checked_axes(std::string_view operation, const Axes& axes, int rank);

void require_rank(std::string_view operation, const Expr& x, int least);
void require_integers(std::string_view operation, std::string_view what, const Expr& x);

/// A window's setting along one of `rank` axes, from one number for each or for all.
std::int64_t checked_setting(std::string_view operation, std::string_view what, Shape each,
                             int rank, int axis, int least);

/// One of a loss's three.
void require_reduction(std::string_view operation, std::string_view reduction);

/// The shape that both broadcast to.
Shape common_shape(std::string_view operation, const Shape& a, const Shape& b);
void require_broadcast(std::string_view operation, const Shape& from, const Shape& to);

/// The same integers, as int64. A run raises if one lies outside 0..end-1.
Expr checked_below(std::int64_t end, const Expr& x, OutOfRange cause);
/// The ends of runs of `rows`, as int32. A run raises if they decrease or pass the last row.
Expr checked_ends(const Expr& ends, std::int64_t rows, OutOfRange cause);
/// The Error's message, for an `index` outside 0..length-1.
std::string describe_miss(OutOfRange cause, std::string_view index, std::int64_t length);

/// Dropout's probability, which must lie in 0..1. If only a run can tell, it is NaN where it
/// raises.
Expr checked_share(std::string_view what, const Expr& p);

}  // namespace warpfuse
