// Scatters in which several elements may go to one place, restated in array math.
#include <algorithm>
#include <cmath>
#include <utility>

#include "math/places.hpp"
#include "plan/rewrite.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

/// Up to this many indices, comparing all pairs is quicker than a table of the target's size.
constexpr std::int64_t max_pairwise = 2048;

Expr convert(const Expr& x, DType dtype) {
  return Expr(make_node(kind::Map{Op::convert}, dtype, x.shape(), {x.node()}));
}

/// Without the axes that cannot cause a clash: when whole rows are written, one element of each.
Places where_contested(const Places& places) {
  Places few = places;
  std::vector<Index> corner(places.shape.size(), Slice{});
  for (std::size_t axis = 0; axis < places.target.size(); ++axis) {
    const AxisSource& to = places.axes[axis];
    const auto changes = [&](const NodePtr& index) {
      const auto* view = index->as<kind::View>();
      return view != nullptr ? std::ranges::count(view->axes, to.axis, &AxisSource::axis) > 0
                             : !index->is<kind::Constant>();
    };
    if (to.index >= 0 || (to.axis >= 0 && std::ranges::any_of(places.indices, changes))) continue;
    if (to.axis >= 0) corner[to.axis] = Slice{0, 1};
    few.axes[axis] = {};
    few.target[axis] = 1;
  }
  for (NodePtr& index : few.indices) index = Expr(index).at(corner).get().node();
  few.shape = few.indices[0]->shape;
  return few;
}

/// True for each element that no later one overwrites.
Expr is_last(const Places& places) {
  const std::int64_t count = element_count(places.shape);
  const Expr order = arange(count, std::nullopt, 1, std::in_range<int>(count) ? int32 : int64);
  if (count <= max_pairwise) {
    // One more than each place's position, since an index out of range reads as zero.
    const Expr numbers = reshape(arange(element_count(places.target)) + 1, places.target);
    const Expr place = reshape(places.read(numbers), {count});
    const Expr last = max(where(expand_dims(place, 1) == place, order, -1), 1);
    return reshape(last == order, places.shape);
  }
  const Expr mine = reshape(order, places.shape);
  return places.read(places.update(full(places.target, -1, mine.dtype()), Update::max, mine)) ==
         mine;
}

/// Adds in any order to the same bits (Demmel and Nguyen's pre-rounding). Each term is cut into
/// pieces on grids so coarse, for the largest term at its place, that float64 sums of them are
/// exact.
Expr add_repeatably(const Expr& array, const Expr& values, const Places& places,
                    std::int64_t max_terms) {
  const double headroom = 4 * static_cast<double>(max_terms);
  const double wanted_bits = std::log2(headroom / finfo(compute_type(array.dtype())).eps);
  const auto pieces = static_cast<int>(std::ceil(wanted_bits / (52 - std::log2(headroom))));

  Expr rest = convert(values, float64);
  const Expr peaks = places.update(zeros(places.target, float64), Update::max,
                                   where(isfinite(rest), abs(rest), 0));
  Expr rounder = places.read(peaks) * headroom;
  const Expr nothing = full(places.target, -0.0, float64);
  Expr total = nothing;
  for (int i = 0; i < pieces; ++i) {
    const Expr piece = where(isfinite(rest + rounder), (rest + rounder) - rounder, rest);
    total += places.update(nothing, Update::add, piece);
    rest = where(isfinite(rest), rest - piece, 0);
    rounder *= headroom * 0x1p-52;
  }
  return convert(convert(array, float64) + total, array.dtype());
}

}  // namespace

NodePtr settle_scatter(const NodePtr& scatter, bool deterministic) {
  kind::Scatter how = *scatter->as<kind::Scatter>();
  if (how.unique) return scatter;
  Nodes operands = scatter->operands;
  const Expr array(operands[0]);
  const Expr values(operands[1]);
  const Places places(*scatter);
  const Places contested = where_contested(places);
  const std::int64_t rivals = element_count(contested.shape);

  if (rivals == 1 || how.update == Update::set) {
    how.unique = true;
    how.masked = rivals > 1 && !operands[1]->is<kind::Constant>();  // equals need no order
    if (how.masked) operands.push_back(broadcast_to(is_last(contested), values.shape()).node());
    return make_node(how, scatter->dtype, scatter->shape, operands);
  }
  const DType dtype = scatter->dtype;
  if (deterministic && is_float(dtype)) return add_repeatably(array, values, places, rivals).node();
  if (itemsize(dtype) >= 4) return scatter;
  const DType wide = is_float(dtype) ? float32 : int32;
  return convert(places.update(convert(array, wide), Update::add, convert(values, wide)), dtype)
      .node();
}

}  // namespace warpfuse
