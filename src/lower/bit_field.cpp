#include "lower/bit_field.hpp"

#include <algorithm>
#include <bit>

namespace warpfuse {
namespace {

/// A field, shifted left by so many `zeros`.
struct ShiftedField : BitField {
  int zeros = 0;

  /// Keeps the low `bits`, which must hold some of the field.
  void cut(int bits, bool as_signed) {
    if (zeros + width >= bits) width = bits - zeros, is_signed = as_signed;
  }
  void shift_right(int count) {
    const int lost = std::max(count - zeros, 0);
    zeros -= count - lost, first += lost, width -= lost;
  }
};

/// At worst, a value is all of its own bits.
ShiftedField field_in(const Body& body, ValueId id) {
  const Value& value = body.values[id];
  const int bits = 8 * itemsize(value.dtype);
  const ShiftedField whole{{id, 0, bits, value.dtype != uint8}};
  const auto* apply = value.as<value::Apply>();
  if (apply == nullptr) return whole;
  const Value& last = body.values[value.operands.back()];
  const auto* constant = last.as<value::Constant>();
  if (!is_integer(last.dtype) || (constant == nullptr && apply->op != Op::convert)) return whole;

  ShiftedField field = field_in(body, value.operands[0]);
  const std::int64_t number = constant != nullptr ? constant->bits : 0;
  int kept = bits;
  bool is_signed = whole.is_signed;
  if (apply->op == Op::bitwise_and && number > 0 && std::has_single_bit(number + 1ULL)) {
    kept = std::popcount(number + 0ULL), is_signed = false;
  } else if (apply->op == Op::bitwise_left_shift && number >= 0 && number < bits) {
    field.zeros += static_cast<int>(number);
  } else if (apply->op == Op::bitwise_right_shift && number >= 0 && number < bits) {
    field.shift_right(static_cast<int>(number));
  } else if (apply->op != Op::convert) {
    return whole;
  }
  // Copies of a sign bit are no part of the field, and must stay copies of it.
  const bool keeps_copies = field.is_signed && !is_signed && field.zeros + field.width < kept;
  if (field.width <= 0 || field.zeros >= kept || keeps_copies) return whole;
  field.cut(kept, is_signed);
  return field;
}

}  // namespace

std::optional<BitField> field_of(const Body& body, ValueId id) {
  const ShiftedField field = field_in(body, id);
  return field.zeros == 0 ? std::optional<BitField>(field) : std::nullopt;
}

std::optional<BitField> converted_field(const Body& body, ValueId id) {
  const Value& value = body.values[id];
  if (value.kind != Value::Kind(value::Apply{Op::convert}) || value.dtype != float32 ||
      !is_integer(body.values[value.operands[0]].dtype)) {
    return {};
  }
  const std::optional<BitField> field = field_of(body, value.operands[0]);
  // Whole bytes are converted fast enough for memory, but not for a product's prologue.
  const int widest = field && body.values[field->word].is<value::Accumulator>() ? 8 : 7;
  return field && field->width <= widest ? field : std::nullopt;
}

}  // namespace warpfuse
