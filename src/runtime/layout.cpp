#include "runtime/layout.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "support.hpp"

namespace warpfuse {
namespace {

/// Far more than any machine has, and small enough that sums of extents cannot overflow.
constexpr std::int64_t max_extent = std::int64_t{1} << 59;

bool is_empty(const ArrayView& array) { return std::ranges::count(array.shape, 0) > 0; }

/// `step` taken any number of times from 0 to `most`.
struct Term {
  std::int64_t step = 0;
  std::int64_t most = 0;
};

/// The axes longer than one, with steps in bytes.
std::vector<Term> terms_of(const ArrayView& array) {
  std::vector<Term> terms;
  const Strides strides = strides_of(array);
  for (auto axis = array.shape.size(); axis-- > 0;) {
    if (array.shape[axis] > 1)
      terms.push_back({std::abs(strides[axis]) * itemsize(array.dtype), array.shape[axis] - 1});
  }
  return terms;
}

/// Whether the terms can add up to `target`; also true once `budget` runs out. With the largest
/// step first, the strides of slices and transposes leave one or two choices for each term.
bool can_reach(std::span<const Term> terms, std::int64_t target, int& budget) {
  if (terms.empty() || target < 0) return target == 0;
  const auto [step, most] = terms.front();
  const auto rest = terms.subspan(1);
  std::int64_t reach = 0;
  std::int64_t divisor = step;
  for (const Term& term : rest) {
    reach += term.step * term.most;
    divisor = std::gcd(divisor, term.step);
  }
  if (target % divisor != 0) return false;
  const std::int64_t fewest = target > reach ? ceil_div(target - reach, step) : 0;
  for (std::int64_t times = std::min(most, target / step); times >= fewest; --times) {
    --budget;
    if (budget < 0 || can_reach(rest, target - times * step, budget)) return true;
  }
  return false;
}

bool can_reach(std::vector<Term> terms, std::int64_t target) {
  std::ranges::sort(terms, std::greater(), &Term::step);
  std::vector<Term> merged;
  for (const Term& term : terms) {
    if (!merged.empty() && merged.back().step == term.step) {
      merged.back().most += term.most;
    } else if (term.step > 0) {
      merged.push_back(term);
    }
  }
  int budget = 1 << 16;
  return can_reach(merged, target, budget);
}

}  // namespace

Strides strides_of(const ArrayView& array) {
  Strides strides = row_major_strides({array.shape.begin(), array.shape.end()});
  for (std::size_t axis = 0; axis < array.strides.size(); ++axis) {
    if (array.shape[axis] != 1) strides[axis] = array.strides[axis];
  }
  return strides;
}

bool is_row_major(const ArrayView& array) {
  std::int64_t expected = 1;
  for (auto axis = array.strides.size(); axis-- > 0;) {
    if (array.shape[axis] != 1 && array.strides[axis] != expected) return is_empty(array);
    expected *= array.shape[axis];
  }
  return true;
}

Extent extent(const ArrayView& array) {
  if (!array.strides.empty() && array.strides.size() != array.shape.size()) {
    fail("strides {} do not suit the shape {}", array.strides, array.shape);
  }
  if (is_empty(array)) return {};
  const std::int64_t element = itemsize(array.dtype);
  Extent result{0, element};
  std::int64_t row_major = 1;
  for (auto axis = array.shape.size(); axis-- > 0;) {
    const std::int64_t stride = array.strides.empty() ? row_major : array.strides[axis];
    std::int64_t span = 0;
    const bool overflow = __builtin_mul_overflow(stride, array.shape[axis] - 1, &span) ||
                          __builtin_mul_overflow(span, element, &span);
    if (overflow || span > max_extent - result.end || span < -max_extent - result.begin) {
      fail("a {} array of shape {} and strides {} reaches past any address", name(array.dtype),
           array.shape, array.strides);
    }
    (span < 0 ? result.begin : result.end) += span;
    row_major *= array.shape[axis];
  }
  return result;
}

bool same_elements(const ArrayView& a, const ArrayView& b) {
  if (a.data != b.data || a.dtype != b.dtype || !std::ranges::equal(a.shape, b.shape)) return false;
  if (a.strides.empty() || b.strides.empty()) return is_row_major(a) && is_row_major(b);
  for (std::size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (a.shape[axis] != 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool share_bytes(const ArrayView& a, const ArrayView& b) {
  if (is_empty(a) || is_empty(b)) return false;
  // They meet if steps up from a's first byte and steps down from b's last cover the distance.
  std::vector<Term> terms = terms_of(a);
  std::ranges::copy(terms_of(b), std::back_inserter(terms));
  terms.push_back({1, itemsize(a.dtype) - 1 + itemsize(b.dtype) - 1});
  const auto first = reinterpret_cast<std::intptr_t>(a.data) + extent(a).begin;
  const auto last = reinterpret_cast<std::intptr_t>(b.data) + extent(b).end - 1;
  return can_reach(std::move(terms), last - first);
}

bool overlaps_itself(const ArrayView& array) {
  if (is_row_major(array)) return false;
  std::vector<Term> axes = terms_of(array);
  std::ranges::sort(axes, {}, &Term::step);
  // Two elements coincide if one or more steps along an axis are undone by steps, in either
  // direction, along the axes with smaller strides.
  std::vector<Term> either_way;
  std::int64_t reach = 0;
  for (const auto [step, most] : axes) {
    if (reach >= step) {
      std::vector<Term> terms = either_way;
      terms.push_back({step, most - 1});
      if (can_reach(std::move(terms), reach - step)) return true;
    }
    either_way.push_back({step, 2 * most});
    reach += step * most;
  }
  return false;
}

}  // namespace warpfuse
