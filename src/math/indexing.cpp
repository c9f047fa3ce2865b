// NumPy's indexing, read and written.
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Which elements of an array some indices name.
struct Selection {
  Shape shape;
  AxisMap axes;               // `index` is a place in `indices`
  std::vector<Expr> indices;  // as the user gave them, but with axes that line up with `shape`
};

template <class T>
const T* entry(const Index& index) {
  return std::get_if<T>(&index.value());
}

const Expr* as_mask(const Index& index) {
  const Expr* array = entry<Expr>(index);
  return array != nullptr && array->dtype() == bool_ ? array : nullptr;
}

/// How many of the array's axes an index uses up, but for an ellipsis.
int axes_used(const Index& index) {
  if (const Expr* mask = as_mask(index)) return mask->ndim();
  return entry<NewAxis>(index) != nullptr || entry<Ellipsis>(index) != nullptr ? 0 : 1;
}

/// Gives the indices exactly one ellipsis, and returns the number of axes that it stands for.
int complete(std::string_view operation, const Shape& shape, std::vector<Index>& indices) {
  const auto ellipses = std::ranges::count_if(indices, entry<Ellipsis>);
  if (ellipses > 1) fail("{}: there is more than one ellipsis", operation);
  if (ellipses == 0) indices.emplace_back(ellipsis);
  int used = 0;
  for (const Index& index : indices) used += axes_used(index);
  if (used > std::ssize(shape)) {
    fail("{}: {} indices are too many for the shape {}", operation, used, shape);
  }
  return static_cast<int>(shape.size()) - used;
}

struct Range {
  std::int64_t start, count, step;
};

Range resolve(std::string_view operation, const Slice& slice, std::int64_t length) {
  if (slice.step == 0) fail("{}: a slice's step cannot be 0", operation);
  const std::int64_t step = std::clamp(slice.step, -length - 1, length + 1);
  const std::int64_t first = step > 0 ? 0 : length - 1;
  const std::int64_t end = step > 0 ? length : -1;
  const auto place = [&](std::int64_t bound) {
    return std::clamp(bound < 0 ? bound + length : bound, std::min(first, end),
                      std::max(first, end));
  };
  const std::int64_t start = slice.start ? place(*slice.start) : first;
  const std::int64_t distance = (slice.stop ? place(*slice.stop) : end) - start;
  const std::int64_t count = ceil_div(step > 0 ? distance : -distance, std::abs(step));
  return {start, std::max<std::int64_t>(count, 0), step};
}

/// Integers and arrays are NumPy's "advanced" indices.
std::optional<Expr> as_advanced(const Index& index) {
  if (const auto* position = entry<std::int64_t>(index)) return *position;
  if (const auto* array = entry<Expr>(index)) return *array;
  return std::nullopt;
}

/// The coordinate, if tracing can tell that it is one element of the axis.
std::optional<std::int64_t> fixed_coordinate(std::string_view operation, const Expr& index,
                                             std::int64_t length, IndexMode mode) {
  if (index.ndim() != 0 || !known_value(index)) return std::nullopt;
  const auto position = std::get<std::int64_t>(*known_value(index));
  if (position >= 0 && position < length) return position;
  if (mode != IndexMode::raise) return std::nullopt;
  if (position < 0 && position >= -length) return position + length;
  fail("{}: index {} is out of range for an axis of length {}", operation, position, length);
}

Selection select(std::string_view operation, const Shape& from, std::vector<Index> indices,
                 IndexMode mode) {
  const int skipped = complete(operation, from, indices);

  // The advanced indices broadcast together. Their axes stay in place if they are all neighbours,
  // and else go first.
  Shape advanced;
  int runs = 0;
  bool in_run = false;
  for (const Index& index : indices) {
    if (as_mask(index) != nullptr) {
      fail("{}: a bool mask gives a shape that depends on the data; use `where`", operation);
    }
    const std::optional<Expr> array = as_advanced(index);
    if (array) {
      require_integers(operation, "an index", *array);
      advanced = common_shape(operation, advanced, array->shape());
    }
    if (array && !in_run) ++runs;
    in_run = array.has_value();
  }

  Selection result;
  std::optional<std::size_t> advanced_end;
  const auto place_advanced = [&] {
    if (advanced_end) return;
    result.shape.insert(result.shape.end(), advanced.begin(), advanced.end());
    advanced_end = result.shape.size();
  };
  const auto next_length = [&] { return from[result.axes.size()]; };
  const auto add_slice = [&](const Slice& slice) {
    const auto [start, count, step] = resolve(operation, slice, next_length());
    result.axes.push_back({start, step, static_cast<int>(result.shape.size())});
    result.shape.push_back(count);
  };

  if (runs > 1) place_advanced();
  for (const Index& index : indices) {
    if (const std::optional<Expr> array = as_advanced(index)) {
      place_advanced();
      if (const auto fixed = fixed_coordinate(operation, *array, next_length(), mode)) {
        result.axes.push_back({.start = *fixed});
      } else {
        result.axes.push_back({.index = static_cast<int>(result.indices.size())});
        result.indices.push_back(*array);
      }
    } else if (const auto* slice = entry<Slice>(index)) {
      add_slice(*slice);
    } else if (entry<NewAxis>(index) != nullptr) {
      result.shape.push_back(1);
    } else {
      for (int i = 0; i < skipped; ++i) add_slice({});
    }
  }

  check_shape(operation, result.shape);
  for (Expr& array : result.indices) {
    Shape shape = array.shape();
    shape.resize(shape.size() + result.shape.size() - *advanced_end, 1);
    array = reshape(array, shape);
  }
  return result;
}

/// A selection as a Gather or Scatter takes it.
struct Access {
  AxisMap axes;
  Nodes operands;
  OutOfRange out_of_range;
};

/// `operands` are those that come before the indices; the first is the array.
Access access(std::string_view operation, const Selection& selection, IndexMode mode,
              Nodes operands) {
  AxisMap axes = without_unit_axes(selection.axes, selection.shape);
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis].index < 0) continue;
    const std::int64_t length = operands[0]->shape[axis];
    if (length == 0 && mode != IndexMode::drop && element_count(selection.shape) > 0) {
      fail("{}: every index is out of range for empty axis {} of {}", operation, axis,
           operands[0]->shape);
    }
    Expr index = selection.indices[axes[axis].index];
    if (operands[0]->dtype == float64) index = Expr(in_float64(index.node()));
    index = converted(index, result_type(index.dtype(), int32));
    if (mode == IndexMode::clip) index = clip(index, 0, length - 1);
    axes[axis].index = static_cast<int>(operands.size());
    operands.push_back(broadcast(index.node(), selection.shape));
  }
  return {std::move(axes), std::move(operands),
          mode == IndexMode::raise ? OutOfRange::raise : OutOfRange::ignore};
}

Expr default_fill(DType dtype) {
  if (is_float(dtype)) return NAN;
  if (dtype == bool_) return true;
  return dtype == uint8 ? iinfo(dtype).max : iinfo(dtype).min;
}

Expr gather(std::string_view operation, const Expr& x, const Selection& selection, IndexMode mode,
            const std::optional<Expr>& fill_value = std::nullopt) {
  if (selection.indices.empty()) return Expr(view(x.node(), selection.shape, selection.axes));
  auto [axes, operands, out_of_range] = access(operation, selection, mode, {x.node()});
  Expr values = x.size() == 0 ? filled_like(x, selection.shape, 0)
                              : Expr(make_node(kind::Gather{std::move(axes), out_of_range},
                                               x.dtype(), selection.shape, std::move(operands)));
  if (mode != IndexMode::fill) return values;

  const Expr fill = fill_value.value_or(default_fill(x.dtype()));
  require_broadcast(operation, fill.shape(), selection.shape);
  require_fit(operation, fill, x.dtype());
  // The gather gives zero by itself.
  if (const auto known = known_double(fill); known == 0 && !std::signbit(*known)) return values;
  for (int axis = 0; axis < x.ndim(); ++axis) {
    if (selection.axes[axis].index < 0) continue;
    const Expr& index = selection.indices[selection.axes[axis].index];
    values = where((index >= 0) & (index < x.shape()[axis]), values, cast_like(x, fill));
  }
  return values;
}

/// `values` in the array's type, without the leading axes of length 1 that NumPy lets it have.
Expr assignable(std::string_view operation, const Expr& values, const Expr& x, std::size_t rank,
                Update update) {
  const DType dtype = x.dtype();
  if (update == Update::add && is_float(values.dtype()) && !is_float(dtype)) {
    fail("{}: cannot add {} to {}", operation, name(values.dtype()), name(dtype));
  }
  require_fit(operation, values, dtype);
  Shape shape = values.shape();
  while (shape.size() > rank && shape.front() == 1) shape.erase(shape.begin());
  const bool summand = update == Update::add && is_float(dtype);
  return reshape(summand ? converted(values, dtype) : cast_like(x, values), shape);
}

Expr scatter(std::string_view operation, const Expr& x, const Selection& selection,
             const Expr& values, Update update, IndexMode mode, bool unique) {
  const Expr given = assignable(operation, values, x, selection.shape.size(), update);
  require_broadcast(operation, given.shape(), selection.shape);
  const Expr updates = broadcast_to(given, selection.shape);
  auto [axes, operands, out_of_range] =
      access(operation, selection, mode, {x.node(), updates.node()});
  if (updates.size() == 0 || x.size() == 0) return asarray(x);
  if (selection.shape == x.shape() &&
      axes == without_unit_axes(identity_axes(x.ndim()), x.shape())) {
    return update == Update::set ? updates : x + updates;
  }
  unique = unique || std::ranges::all_of(selection.indices,
                                         [](const Expr& index) { return index.size() == 1; });
  return Expr(make_node(kind::Scatter{std::move(axes), out_of_range, update, unique}, x.dtype(),
                        x.shape(), std::move(operands)));
}

/// Writes through a mask, as a `where` over the axes that the mask covers.
Expr masked_write(std::string_view operation, const Expr& x, std::vector<Index> indices,
                  const Expr& values, Update update, IndexMode mode) {
  if (std::ranges::count_if(indices, entry<Expr>) > 1) {
    fail("{}: a bool mask cannot be combined with other index arrays", operation);
  }
  const int skipped = complete(operation, x.shape(), indices);
  const auto place = std::ranges::find_if(indices, as_mask);
  const Expr mask = *as_mask(*place);
  int trailing = 0;  // axes of the region that come after the mask's
  for (auto index = place + 1; index != indices.end(); ++index) {
    if (entry<std::int64_t>(*index) == nullptr)
      trailing += entry<Ellipsis>(*index) != nullptr ? skipped : 1;
  }
  indices.insert(indices.erase(place), mask.ndim(), Slice{});

  const Selection selection = select(operation, x.shape(), indices, mode);
  const auto after = selection.shape.end() - trailing;
  if (const Shape covered(after - mask.ndim(), after); covered != mask.shape()) {
    fail("{}: a mask of shape {} cannot index axes of lengths {}", operation, mask.shape(),
         covered);
  }
  const Expr given = assignable(operation, values, x, trailing, update);
  if (given.ndim() > trailing) {
    fail("{}: values of shape {} would have to match the count of a mask; use `where`", operation,
         values.shape());
  }
  require_broadcast(operation, given.shape(), {after, selection.shape.end()});

  Shape mask_shape = mask.shape();
  mask_shape.resize(mask.ndim() + trailing, 1);
  const Expr old = gather(operation, x, selection, mode);
  const Expr region =
      where(reshape(mask, mask_shape), update == Update::add ? old + given : given, old);
  return scatter(operation, x, selection, region, Update::set, mode, true);
}

Expr write(std::string_view operation, const Expr& array, const std::vector<Index>& indices,
           const Expr& values, Update update, IndexMode mode, bool unique) {
  const Expr x = assignment_target(array, values);
  if (std::ranges::any_of(indices, as_mask)) {
    return masked_write(operation, x, indices, values, update, mode);
  }
  return scatter(operation, x, select(operation, x.shape(), indices, mode), values, update, mode,
                 unique);
}

}  // namespace

IndexMode index_mode(std::string_view name) {
  if (name == "raise" || name == "promise_in_bounds") return IndexMode::raise;
  if (name == "drop" || name == "fill") return IndexMode::drop;
  if (name == "clip") return IndexMode::clip;
  fail("index: the mode '{}' is none of raise, drop, fill, clip, promise_in_bounds", name);
}

Expr At::get(IndexMode mode, const std::optional<Expr>& fill_value) const {
  return gather("index", array_, select("index", array_.shape(), indices_, mode), mode, fill_value);
}

Expr At::set(const Expr& values, IndexMode mode, bool unique_indices) const {
  return write("at.set", array_, indices_, values, Update::set, mode, unique_indices);
}

Expr At::add(const Expr& values, IndexMode mode, bool unique_indices) const {
  return write("at.add", array_, indices_, values, Update::add, mode, unique_indices);
}

Expr take(const Expr& x, const Expr& indices, std::optional<int> axis, IndexMode mode) {
  if (!axis) return take(reshape(x, {x.size()}), indices, 0, mode);
  require_integers("take", "the indices", indices);
  std::vector<Index> entries(checked_axis("take", *axis, x.ndim()), Slice{});
  entries.emplace_back(indices);
  return gather("take", x, select("take", x.shape(), std::move(entries), mode), mode);
}

Expr take_along_axis(const Expr& x, const Expr& indices, int axis, IndexMode mode) {
  constexpr std::string_view operation = "take_along_axis";
  axis = checked_axis(operation, axis, x.ndim());
  require_integers(operation, "the indices", indices);
  Selection selection{indices.shape(), identity_axes(x.ndim()), {indices}};
  bool matches = indices.ndim() == x.ndim();
  for (int other = 0; matches && other < x.ndim(); ++other) {
    const std::int64_t length = x.shape()[other];
    if (other == axis || length == 1) {
      selection.axes[other] = {.index = other == axis ? 0 : -1};
    } else {
      matches = selection.shape[other] == length || selection.shape[other] == 1;
      selection.shape[other] = length;
    }
  }
  if (!matches) {
    fail("{}: indices of shape {} do not match the shape {} off axis {}", operation,
         indices.shape(), x.shape(), axis);
  }
  return gather(operation, x, selection, mode);
}

NodePtr picks(const Node& gather) {
  const AxisMap& axes = gather.as<kind::Gather>()->axes;
  const Node& source = *gather.operands[0];
  if (axes.back().index < 0 || gather.size() * source.shape.back() != source.size()) return nullptr;
  const bool by_position =
      axes.size() == 2 && axes[0].index >= 0 && gather.operands[axes[0].index]->is<kind::Iota>();
  return by_position || keeps_rows(axes, source.shape) ? gather.operands[axes.back().index]
                                                       : nullptr;
}

namespace {

/// The column that each row picks, counted from one, since a gather gives zero for a miss.
Expr picked_columns(Shape shape, const NodePtr& indices, OutOfRange out_of_range) {
  const Expr columns = arange(std::exchange(shape.back(), 1)) + 1;
  const kind::Gather look_up{{{.index = 1}}, out_of_range};
  return Expr(make_node(look_up, int64, shape, {columns.node(), reshape(indices, shape)}));
}

}  // namespace

Expr is_picked(const Shape& shape, const NodePtr& indices, OutOfRange out_of_range) {
  return arange(shape.back()) + 1 == picked_columns(shape, indices, out_of_range);
}

Expr only_picked(const Expr& x, const NodePtr& indices, OutOfRange out_of_range) {
  const Expr hits = is_picked(x.shape(), indices, out_of_range);
  if (out_of_range == OutOfRange::ignore) return where(hits, x, 0);
  const Expr missed = picked_columns(x.shape(), indices, out_of_range) == 0;
  return where(hits, x, where(missed, NAN, zeros({}, x.dtype())));
}

Expr searchsorted(const Expr& sorted, const Expr& values, std::string_view side,
                  const std::optional<Expr>& sorter) {
  if (side != "left" && side != "right")
    fail("searchsorted: side is 'left' or 'right', not '{}'", side);
  if (sorted.ndim() != 1) fail("searchsorted: the shape {} does not have one axis", sorted.shape());
  if (sorter && sorter->shape() != sorted.shape()) {
    fail("searchsorted: a sorter of shape {} cannot order the shape {}", sorter->shape(),
         sorted.shape());
  }
  const Expr ordered = sorter ? take(sorted, *sorter) : sorted;
  // A binary search, unrolled: each step settles one bit of the count of elements that go before.
  Expr count = zeros(values.shape(), int64);
  for (auto step = std::bit_floor<std::uint64_t>(sorted.size()); step > 0; step /= 2) {
    const Expr last = take(ordered, count + (step - 1), 0, IndexMode::clip);
    Expr before = side == "left" ? last < values : last <= values;
    if (is_float(values.dtype())) {  // NaN sorts last
      before = before | (side == "left" ? isnan(values) & !isnan(last) : isnan(values));
    }
    count = where(before & (count + step <= sorted.size()), count + step, count);
  }
  return count;
}

}  // namespace warpfuse
