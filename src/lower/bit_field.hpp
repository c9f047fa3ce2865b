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

/// The short field that a value converts to a float32, however it is spelled.
std::optional<BitField> converted_field(const Body& body, ValueId id);

}  // namespace warpfuse
