// Tells from a mask which tiles of scores are empty, partial or full.
// Interval arithmetic on the mask, written out as array math. Positions are bounded by a tile's
// corners. What depends on data, such as `doc[b, i]`, is bounded by reductions over each tile,
// which are ordinary steps of the plan, and so are shared by all layers with that mask.
#include "kernels/attention/operands.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// For a bool, `low` says that it is true throughout, and `high` that it may be anywhere.
struct Bounds {
  Expr low, high;
  double width = 0;   // no less than high - low
  Expr valid = true;  // false where an integer may have wrapped between the two
};

/// Below this width, an integer that wraps within a tile puts the bounds out of order.
constexpr double max_bounds_width = 0x1p30;
constexpr double unknown_width = 0x1p64;

class Judge {
 public:
  Judge(std::span<const NodePtr> captured, const TileGrid& grid)
      : captured_(captured), grid_(grid), at_(every_position(grid.space)) {}

  /// It recurses, but the family takes only small rules.
  std::optional<Bounds> bounds(const NodePtr& node) {
    if (const auto found = known_.find(node.get()); found != known_.end()) return found->second;
    const bool by_query = depends_on(node, parameter::query);
    const bool by_key = depends_on(node, parameter::key);
    std::optional<Bounds> result;
    if (is_float(node->dtype) || !node->shape.empty()) {
      result = std::nullopt;
    } else if ((!by_query || grid_.space[2] == 1) && (!by_key || grid_.keys == 1)) {
      const Expr value = apply_rule(node, at_, captured_);
      result = {value, value};
    } else if (node->is<kind::Parameter>()) {
      const int axis = by_query ? 2 : 3;
      const Expr first = coordinates(axis, grid_.space[axis]) * tile(axis);
      result = {first, minimum(first + tile(axis), grid_.space[axis]) - 1, double(tile(axis))};
    } else if (result = derived(*node); result) {
      if (is_integer(node->dtype)) result->valid = result->valid & (result->low <= result->high);
    } else if (by_query != by_key || (node->dtype == bool_ && grid_.may_scan)) {
      result = scanned(node);
    } else if (node->dtype == bool_) {
      result = {false, true};
    }
    return known_.emplace(node.get(), result).first->second;
  }

 private:
  std::int64_t tile(int axis) const {
    return axis < 2 ? 1 : axis == 2 ? grid_.queries : grid_.keys;
  }

  /// The exact bounds, from the value at every position in each tile.
  Bounds scanned(const NodePtr& node) const {
    RuleArguments at = at_;
    std::vector<Index> tiles;
    Shape split;
    for (int axis = 0; axis < 4; ++axis) {
      const std::int64_t length = grid_.space[axis];
      // Each sequence of a paged cache ends at a place of its own.
      const std::int64_t alike =
          grid_.lengths && axis == 0 ? 1 : grain_of(node, parameter::batch + axis);
      // Tiles that lie within one grain share an entry.
      const std::int64_t span = alike > 0 && alike % tile(axis) == 0 ? alike : tile(axis);
      const std::int64_t grain = std::gcd(alike, span), count = ceil_div(length, span);
      const Expr every = coordinates(axis, count * (span / grain));
      const Expr position = grain > 1 ? every * grain : every;
      const bool is_ragged = grid_.lengths && axis >= 2;
      const Expr last =
          is_ragged ? maximum(reshape(Expr(grid_.lengths), {-1, 1, 1, 1}), 1) - 1 : length - 1;
      const bool inside = (position.size() - 1) * grain < length && !is_ragged;
      at[parameter::batch + axis] = (inside ? position : minimum(position, last)).node();
      split.insert(split.end(), {alike > 0 ? count : 1, span / grain});
      const Expr number = coordinates(axis, alike > 0 ? length : 1);
      tiles.emplace_back(span > tile(axis) ? floor_divide(number, span / tile(axis)) : number);
    }
    const auto of_tile = [&](const Expr& table) { return table.at(tiles).get(IndexMode::clip); };
    const Expr tiled = reshape(apply_rule(node, at, captured_), split);
    return {of_tile(min(tiled, {1, 3, 5, 7})), of_tile(max(tiled, {1, 3, 5, 7})), unknown_width};
  }

  static Bounds compared(Op op, const Bounds& a, const Bounds& b) {
    const auto doubting = [&](const Expr& always, const Expr& ever) {
      const Expr valid = a.valid & b.valid;
      return Bounds{always & valid, ever | !valid};
    };
    if (op == Op::less) return doubting(a.high < b.low, a.low < b.high);
    if (op == Op::less_equal) return doubting(a.high <= b.low, a.low <= b.high);
    const Bounds equal =
        doubting((a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high));
    return op == Op::equal ? equal : Bounds{!equal.high, !equal.low};
  }

  static std::optional<Bounds> logical(Op op, const std::vector<Bounds>& x) {
    switch (op) {
      case Op::bitwise_and: return Bounds{x[0].low & x[1].low, x[0].high & x[1].high};
      case Op::bitwise_or: return Bounds{x[0].low | x[1].low, x[0].high | x[1].high};
      case Op::equal:  // as `~x` is `x == false`
        return Bounds{(x[0].low & x[1].low) | !(x[0].high | x[1].high),
                      (x[0].high & x[1].high) | !(x[0].low | x[1].low)};
      case Op::where:
        return Bounds{(x[1].low | !x[0].high) & (x[2].low | x[0].low),
                      (x[1].high & x[0].high) | (x[2].high & !x[0].low)};
      default: return std::nullopt;
    }
  }

  static std::optional<Bounds> arithmetic(const Node& node, Bounds a, Bounds b) {
    const Op op = node.as<kind::Map>()->op;
    if (op == Op::convert || op == Op::cast) {
      if (!can_cast(node.operands[0]->dtype, node.dtype)) return std::nullopt;
      return Bounds{converted(a.low, node.dtype), converted(a.high, node.dtype), a.width, a.valid};
    }
    // Data may be of any width, so that is tested tile by tile.
    for (Bounds* data : {&a, &b}) {
      if (data->width < unknown_width) continue;
      const Expr width = data->high - data->low;
      data->valid = data->valid & (width >= 0) & (width < 1 << 24);
      data->width = 1 << 24;
    }
    const auto made = [&](const Expr& low, const Expr& high, double width) {
      return width < max_bounds_width ? std::optional(Bounds{low, high, width, a.valid & b.valid})
                                      : std::nullopt;
    };
    const double widths = a.width + b.width;
    if (op == Op::multiply && node.operands[0]->is<kind::Constant>()) std::swap(a, b);
    const double factor = known_double(b.low).value_or(0);
    switch (op) {
      case Op::add: return made(a.low + b.low, a.high + b.high, widths);
      case Op::subtract: return made(a.low - b.high, a.high - b.low, widths);
      case Op::negative: return made(-a.high, -a.low, a.width);
      case Op::maximum: return made(maximum(a.low, b.low), maximum(a.high, b.high), widths);
      case Op::minimum: return made(minimum(a.low, b.low), minimum(a.high, b.high), widths);
      case Op::abs:
        a.valid = a.valid & (abs(a.low) >= 0);
        return made(maximum(maximum(a.low, -a.high), 0), maximum(-a.low, a.high), a.width);
      case Op::multiply:
        return factor > 0 ? made(a.low * b.low, a.high * b.low, a.width * factor) : std::nullopt;
      case Op::floor_divide:
        return factor > 0 ? made(floor_divide(a.low, b.low), floor_divide(a.high, b.low), a.width)
                          : std::nullopt;
      default: return std::nullopt;
    }
  }

  std::optional<Bounds> derived(const Node& node) {
    if (!node.is<kind::Map>()) return std::nullopt;
    std::vector<Bounds> x;
    for (const NodePtr& operand : node.operands) {
      const auto found = bounds(operand);
      if (!found) return std::nullopt;
      x.push_back(*found);
    }
    const Op op = node.as<kind::Map>()->op;
    const DType dtype = node.operands.back()->dtype;
    if (dtype == bool_) return node.dtype == bool_ ? logical(op, x) : std::nullopt;
    if (info(op).rule == TypeRule::comparison) return compared(op, x[0], x[1]);
    if (op == Op::where || itemsize(node.dtype) < 4) return std::nullopt;
    return arithmetic(node, x[0], x.back());
  }

  std::span<const NodePtr> captured_;
  const TileGrid& grid_;
  RuleArguments at_;
  std::map<const Node*, std::optional<Bounds>> known_;
};

}  // namespace

Expr tile_states(const NodePtr& mask, std::span<const NodePtr> captured, const TileGrid& grid) {
  const Bounds visible = *Judge(captured, grid).bounds(mask);
  return astype(visible.low, int32) + astype(visible.high, int32);
}

}  // namespace warpfuse
