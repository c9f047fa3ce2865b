#include "lower/builder.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "process/interruption.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

Interval full_range(DType dtype) {
  if (!is_integer(dtype)) return {0, 1};
  return {iinfo(dtype).min, iinfo(dtype).max};
}

bool fits(Interval range, DType dtype) {
  return range.low >= full_range(dtype).low && range.high <= full_range(dtype).high;
}

}  // namespace

ValueId Builder::add(Value::Kind kind, DType dtype, std::vector<ValueId> operands,
                     std::optional<Interval> range) {
  check_interruption();
  if (dtype == int64 && range && fits(*range, int32)) dtype = int32;
  Value value{std::move(kind), dtype, std::move(operands), range.value_or(full_range(dtype))};
  if (const Affine* index = value.index()) {
    for (const Affine::Term& term : index->terms) value.operands.push_back(term.value);
  }
  if (value.access() != nullptr && value.access()->guard != no_value) {
    value.operands.push_back(value.access()->guard);
  }
  const auto [place, fresh] =
      known_.try_emplace({value.operands, dtype, value.kind}, body_.values.size());
  if (fresh) body_.values.push_back(std::move(value));
  return place->second;
}

Interval Builder::range(const Affine& index) const {
  Interval total{index.offset, index.offset};
  const auto extend = [&](Interval range, std::int64_t stride) {
    total.low += stride * (stride > 0 ? range.low : range.high);
    total.high += stride * (stride > 0 ? range.high : range.low);
  };
  for (int axis = 0; axis < body_.rank(); ++axis) {
    extend({0, body_.axes[axis].length - 1}, index.strides[axis]);
  }
  for (const Affine::Term& term : index.terms) extend((*this)[term.value].range, term.stride);
  return total;
}

ValueId Builder::constant(Number number, DType dtype, const void* origin) {
  if (const auto* real = std::get_if<double>(&number)) {
    const bool literal = *real == 0 || std::abs(*real) == 1 || !std::isfinite(*real);
    return add(value::Constant{std::bit_cast<std::int64_t>(*real), literal ? nullptr : origin},
               dtype);
  }
  const auto integer = std::get<std::int64_t>(number);
  const bool literal = integer >= -1 && integer <= 1;
  return add(value::Constant{integer, literal ? nullptr : origin}, dtype, {},
             Interval{integer, integer});
}

ValueId Builder::position(const Affine& index) {
  return add(value::Position{index}, int64, {}, range(index));
}

std::optional<Interval> Builder::narrow_range(Op op, const std::vector<ValueId>& operands) const {
  std::vector<Interval> ranges;
  for (const ValueId id : operands) {
    if ((*this)[id].dtype == int64) return std::nullopt;
    ranges.push_back((*this)[id].range);
  }
  if (op == Op::where) {
    return Interval{std::min(ranges[1].low, ranges[2].low),
                    std::max(ranges[1].high, ranges[2].high)};
  }
  return info(op).interval != nullptr ? info(op).interval(ranges) : std::nullopt;
}

std::optional<Affine> Builder::distance(ValueId to, ValueId from) const {
  for (const ValueId id : {to, from}) {
    const Value& value = (*this)[id];
    if (!value.is<value::Position>() || value.dtype != int32 || !value.operands.empty()) return {};
  }
  Affine index = *(*this)[to].index();
  const Affine& start = *(*this)[from].index();
  for (int axis = 0; axis < body_.rank(); ++axis) {
    if (index.strides[axis] != 0 && start.strides[axis] != 0) return {};
  }
  index.add(start, -1);
  return index;
}

ValueId Builder::apply(Op op, DType dtype, std::vector<ValueId> operands, bool fast) {
  if ((op == Op::floor_divide || op == Op::remainder) && is_integer(dtype) && itemsize(dtype) > 1) {
    const auto* divisor = (*this)[operands[1]].as<value::Constant>();
    if (divisor != nullptr && divisor->bits > 0) {
      return divide(operands[0], divisor->bits, op == Op::remainder);
    }
  }
  // An offset of zero must not hide a position, or a lookup at it would go element by element.
  for (int i = 0; i < 2 && op == Op::add && dtype == int64; ++i) {
    const auto* place = (*this)[operands[i]].as<value::Position>();
    const auto* offset = (*this)[operands[1 - i]].as<value::Constant>();
    if (place != nullptr && offset != nullptr && offset->bits == 0) return operands[i];
  }
  if (op == Op::subtract && dtype == int64) {
    if (const auto index = distance(operands[0], operands[1])) return position(*index);
  }
  std::optional<Interval> range = is_integer(dtype) ? narrow_range(op, operands) : std::nullopt;
  if (range && !fits(*range, dtype == int64 ? int32 : dtype)) range.reset();

  const bool wide = (dtype == int64 && !range) || std::ranges::any_of(operands, [&](ValueId id) {
                      return (*this)[id].dtype == int64;
                    });
  for (ValueId& id : operands) {
    if (wide && (*this)[id].dtype == int32) id = widen(id, int64);
  }
  fast = fast && dtype == float32 && !info(op).cuda_fast.empty();
  return add(value::Apply{op, fast}, dtype, std::move(operands), range);
}

ValueId Builder::widen(ValueId from, DType dtype) {
  return add(value::Apply{Op::convert}, dtype, {from});
}

ValueId Builder::convert(ValueId from, DType dtype) {
  const DType source = (*this)[from].dtype;
  const Interval range = (*this)[from].range;
  if (source == dtype || (source == int32 && dtype == int64)) return from;
  if (is_float(source) || !is_integer(dtype) || !fits(range, dtype)) return widen(from, dtype);
  return add(value::Apply{Op::convert}, dtype, {from}, range);
}

bool Builder::is_exact(ValueId id, DType narrow) const {
  const auto* load = (*this)[id].as<value::Load>();
  const auto* tap = (*this)[id].as<value::Tap>();
  return (tap != nullptr && body_.windows[tap->window].dtype == narrow) ||
         (load != nullptr && load->access.dtype == narrow) || picks_.contains({id, narrow});
}

ValueId Builder::round(ValueId from, DType narrow) {
  const Value& value = (*this)[from];
  if (is_exact(from, narrow) || value.kind == Value::Kind(value::Round{narrow})) return from;
  const auto* apply = value.as<value::Apply>();
  const auto is_choice = [&](ValueId id) {
    const auto* constant = (*this)[id].as<value::Constant>();
    const bool is_fill = constant != nullptr && constant->origin == nullptr &&
                         (constant->bits == 0 || std::isinf(std::bit_cast<double>(constant->bits)));
    return is_fill || (*this)[id].dtype == bool_ || is_exact(id, narrow);
  };
  // A choice among an array's elements, such as a window's maximum, is one of them.
  if (apply != nullptr && is_among(apply->op, {Op::where, Op::maximum, Op::minimum}) &&
      itemsize(narrow) == 2 && std::ranges::all_of(value.operands, is_choice)) {
    picks_.emplace(from, narrow);
    return from;
  }
  return add(value::Round{narrow}, float32, {from});
}

ValueId Builder::divide(ValueId dividend, std::int64_t divisor, bool remainder) {
  const Interval from = (*this)[dividend].range;
  if (!std::in_range<std::int32_t>(divisor)) dividend = widen(dividend, int64);
  const Interval range =
      remainder ? Interval{0, divisor - 1}
                : Interval{floor_div(from.low, divisor), floor_div(from.high, divisor)};
  return add(value::Divide{divisor, remainder}, int64, {dividend}, range);
}

ValueId Builder::both(ValueId a, ValueId b) {
  if (a == no_value || b == no_value) return std::max(a, b);
  return apply(Op::bitwise_and, bool_, {a, b});
}

ValueId Builder::load(const Access& access) {
  return add(value::Load{access}, compute_type(access.dtype));
}

void Builder::store(const Access& access, ValueId from, Update update) {
  const auto* round = (*this)[from].as<value::Round>();
  if (round != nullptr && round->to == access.dtype) from = (*this)[from].operands[0];
  add(value::Store{access, update}, compute_type(access.dtype), {from});
}

}  // namespace warpfuse
