#include "nn/nibbles.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "support.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

Expr encode_int4(const Expr& x) { return astype(round(x), int32) & 15; }

/// A sign, and the number of one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
Expr encode_e2m1(const Expr& x) {
  const Expr size = abs(x);
  const Expr number = minimum(round(2 * size), minimum(round(size) + 2, round(size / 2) + 4));
  return astype(number, int32) | astype(signbit(x), int32) * 8;
}

Expr decode_e2m1(const Expr& nibble) {
  const Expr number = where(nibble < 0, nibble + 8, nibble);
  return copysign(maximum(number * 0.5, maximum(number - 2, 2 * number - 8)), nibble);
}

constexpr std::array nibble_formats{
    NibbleFormat{"int4", 7, encode_int4, [](const Expr& nibble) { return nibble; }},
    NibbleFormat{"float4_e2m1", 6, encode_e2m1, decode_e2m1}};

}  // namespace

const NibbleFormat& NibbleFormat::named(std::string_view operation, std::string_view name) {
  const auto* found = std::ranges::find(nibble_formats, name, &NibbleFormat::name);
  if (found == nibble_formats.end())
    fail("{}: the format '{}' is neither 'int4' nor 'float4_e2m1'", operation, name);
  return *found;
}

Expr NibbleFormat::packed(std::string_view operation, const Expr& x) const {
  if (x.ndim() == 0 || x.shape().back() % 2 != 0) {
    fail("{}: {} values lie in pairs, so the last axis of {} must have an even length", operation,
         name, x.shape());
  }
  const auto codes = [&](int first) { return encode(x.at(ellipsis, Slice{first, {}, 2}).get()); };
  return astype(codes(0) | codes(1) * 16, uint8);
}

Expr NibbleFormat::unpacked(std::string_view operation, const Expr& bytes) const {
  if (bytes.dtype() != uint8 || bytes.ndim() == 0) {
    fail("{}: {} values come packed in an array of uint8, not in {}{}", operation, name,
         warpfuse::name(bytes.dtype()), bytes.shape());
  }
  // Each half is left at the top of a signed word, and scaled down as a float. That takes fewer
  // integer instructions than shifts do, and those run at half the rate.
  const Expr word = astype(astype(bytes, int8), int32);
  const Expr low = astype(word * (1 << 28), float32) * 0x1p-28;
  const Expr high = astype(word & ~15, float32) * 0x1p-4;
  Shape shape = bytes.shape();
  shape.back() *= 2;
  return decode(reshape(stack({low, high}, -1), shape));
}

}  // namespace warpfuse
