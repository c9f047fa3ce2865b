// Shifts and masks that take a few bits out of an integer, as unpacking weights does.
#pragma once

#include <optional>

#include "lower/body.hpp"

namespace warpfuse {

/// `width` bits of the value `word`, from bit `first` on.
struct BitField {
  ValueId word = no_value;
  int first = 0;
  int width = 0;
  bool is_signed = false;
};

/// The field that an integer value is, however it is spelled. That may be all of its own bits.
std::optional<BitField> field_of(const Body& body, ValueId id);
/// The short one that a value converts to a float32.
std::optional<BitField> converted_field(const Body& body, ValueId id);

}  // namespace warpfuse
