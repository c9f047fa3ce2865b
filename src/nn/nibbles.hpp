// The 4-bit formats. Two values share a uint8 along the last axis, the first in its low half.
#pragma once

#include <string_view>

#include "warpfuse/expr.hpp"

namespace warpfuse {

struct NibbleFormat {
  std::string_view name;
  double largest = 0;
  Expr (*encode)(const Expr& x) = nullptr;     // to the int32 codes 0 to 15
  Expr (*decode)(const Expr& code) = nullptr;  // from those as uint8, to float32

  /// Throws if there is none. `operation` begins the message, here and below.
  static const NibbleFormat& named(std::string_view operation, std::string_view name);

  /// Rounds to nearest. No value may pass `largest`.
  Expr packed(std::string_view operation, const Expr& x) const;
  /// As float32.
  Expr unpacked(std::string_view operation, const Expr& bytes) const;
};

}  // namespace warpfuse
