#include "math/checks.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {

int checked_axis(std::string_view operation, int axis, int rank) {
  if (axis < -rank || axis >= rank) {
    fail("{}: axis {} is out of range for {} axes", operation, axis, rank);
  }
  return axis < 0 ? axis + rank : axis;
}

std::vector<int> checked_axes(std::string_view operation, const Axes& axes, int rank) {
  std::vector<int> result;
  if (!axes.list()) {
    result.resize(rank);
    std::iota(result.begin(), result.end(), 0);
    return result;
  }
  for (const int axis : *axes.list()) {
    result.push_back(checked_axis(operation, axis, rank));
    if (std::ranges::count(result, result.back()) > 1) {
      fail("{}: the axes {} name axis {} twice", operation, *axes.list(), result.back());
    }
  }
  return result;
}

void require_rank(std::string_view operation, const Expr& x, int least) {
  if (x.ndim() < least) {
    fail("{}: the shape {} has too few axes; it takes at least {}", operation, x.shape(), least);
  }
}

void require_integers(std::string_view operation, std::string_view what, const Expr& x) {
  if (!is_integer(x.dtype())) {
    fail("{}: {} must have an integer type, not {}", operation, what, name(x.dtype()));
  }
}

std::int64_t checked_setting(std::string_view operation, std::string_view what, Shape each,
                             int rank, int axis, int least) {
  if (each.size() == 1) each = Shape(rank, each[0]);
  if (std::ssize(each) != rank) {
    fail("{}: the {} must be one integer{}, not {}", operation, what,
         std::array{"", " or two", " or three"}[rank - 1], each);
  }
  if (each[axis] < least || !std::in_range<int>(each[axis])) {
    fail("{}: the {} ({}) must be from {} to 2^31 - 1", operation, what, fmt::join(each, ", "),
         least);
  }
  return each[axis];
}

void require_reduction(std::string_view operation, std::string_view reduction) {
  if (reduction != "mean" && reduction != "sum" && reduction != "none") {
    fail("{}: reduction is 'mean', 'sum' or 'none', not '{}'", operation, reduction);
  }
}

Shape common_shape(std::string_view operation, const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape shape = a.size() < b.size() ? b : a;
  auto length = shape.end() - std::ssize(shorter);
  for (const std::int64_t other : shorter) {
    if (*length == 1) *length = other;
    if (other != 1 && other != *length) {
      fail("{}: the shapes {} and {} do not broadcast", operation, a, b);
    }
    ++length;
  }
  return shape;
}

void require_broadcast(std::string_view operation, const Shape& from, const Shape& to) {
  const auto stretches = [](std::int64_t a, std::int64_t b) { return a == b || a == 1; };
  if (from.size() > to.size() || !std::equal(from.rbegin(), from.rend(), to.rbegin(), stretches)) {
    fail("{}: the shape {} does not broadcast to {}", operation, from, to);
  }
}

Expr checked_below(std::int64_t end, const Expr& x, OutOfRange cause) {
  const kind::Gather look_up{{{.index = 1}}, cause};
  return Expr(
      make_node(look_up, int64, x.shape(), {arange(end).node(), converted(x, int64).node()}));
}

// Each end, and each run's length, is used as an index, which is what checks it.
Expr checked_ends(const Expr& ends, std::int64_t rows, OutOfRange cause) {
  const auto within_rows = [&](const Expr& x) { return checked_below(rows + 1, x, cause); };
  const Expr wide = converted(ends, int64);
  const Expr lengths = diff(wide, 0, 1, zeros({1}, int64));
  return astype(within_rows(wide - lengths + within_rows(lengths)), int32);
}

std::string describe_miss(OutOfRange cause, std::string_view index, std::int64_t length) {
  switch (cause) {
    case OutOfRange::page:
      return fmt::format("paged_attention: page {} is out of range for a cache of {} pages", index,
                         length);
    case OutOfRange::cache_length:
      return fmt::format(
          "paged_attention: the length {} is out of range for a page table that holds {} keys for "
          "each sequence",
          index, length - 1);
    case OutOfRange::query_end:
      return fmt::format(
          "paged_attention: the query ends are out of range: they must not decrease, and must lie "
          "in 0..{}",
          length - 1);
    case OutOfRange::group_end:
      return fmt::format(
          "grouped_matmul: the groups' ends are out of range: they must not decrease, and must lie "
          "in 0..{}",
          length - 1);
    case OutOfRange::sequence_end:
      return fmt::format(
          "linear_attention: the ends are out of range: they must not decrease, and must lie in "
          "0..{}",
          length - 1);
    case OutOfRange::expert_slot:
      return fmt::format("moe: more tokens pick the experts of one rank than its capacity of {}",
                         length);
    case OutOfRange::dropout_share: return "dropout: the probability p is NaN or outside 0..1";
    default: return fmt::format("index {} is out of range for an axis of length {}", index, length);
  }
}

Expr checked_share(std::string_view what, const Expr& p) {
  if (const std::optional<double> known = known_double(p)) {
    if (std::isnan(*known) || *known < 0 || *known > 1)
      fail("{} is {}, outside 0..1", what, *known);
    return p;
  }
  const Expr miss = converted(~((p >= 0) & (p <= 1)), int64);
  const Expr is_valid = checked_below(1, miss, OutOfRange::dropout_share) == miss;
  if (!p.is_weak()) return where(is_valid, p, NAN);
  return Expr::weak(where(is_valid, converted(p, float64), NAN).node());
}

}  // namespace warpfuse
