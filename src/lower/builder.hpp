// Adds values to a Body: each at most once, and an int64 in 32 bits whenever its range allows.
#pragma once

#include <map>
#include <set>
#include <tuple>

#include "lower/body.hpp"

namespace warpfuse {

class Builder {
 public:
  explicit Builder(std::vector<Body::Axis> axes) : body_{.axes = std::move(axes)} {}

  Body& body() { return body_; }
  const Value& operator[](ValueId id) const { return body_.values[id]; }

  /// The index that is `offset` everywhere.
  Affine fixed(std::int64_t offset) const { return {offset, Strides(body_.axes.size())}; }
  Interval range(const Affine& index) const;

  /// A literal with no `origin`, or if it is 0, 1, -1 or not finite.
  ValueId constant(Number number, DType dtype, const void* origin = nullptr);
  ValueId position(const Affine& index);
  /// `dtype` is a compute type: the result's.
  ValueId apply(Op op, DType dtype, std::vector<ValueId> operands, bool fast = false);
  ValueId convert(ValueId from, DType dtype);
  ValueId round(ValueId from, DType narrow);
  ValueId divide(ValueId dividend, std::int64_t divisor, bool remainder);
  /// The conjunction of two guards, either of which may be absent.
  ValueId both(ValueId a, ValueId b);
  ValueId load(const Access& access);
  void store(const Access& access, ValueId from, Update update = Update::set);

  /// With no `range`, an integer may take any value of its type.
  ValueId add(Value::Kind kind, DType dtype, std::vector<ValueId> operands = {},
              std::optional<Interval> range = std::nullopt);

 private:
  /// Between positions along different axes, as `key - query` is. As one index, it takes one
  /// addition.
  std::optional<Affine> distance(ValueId to, ValueId from) const;
  /// Whether it is an element of an array of that type.
  bool is_exact(ValueId id, DType narrow) const;
  std::optional<Interval> narrow_range(Op op, const std::vector<ValueId>& operands) const;
  /// Converts even where `convert` would keep an int64 in 32 bits.
  ValueId widen(ValueId from, DType dtype);

  Body body_;
  std::map<std::tuple<std::vector<ValueId>, DType, Value::Kind>, ValueId> known_;
  std::set<std::pair<ValueId, DType>> picks_;  // choices that need no rounding to that type
};

}  // namespace warpfuse
