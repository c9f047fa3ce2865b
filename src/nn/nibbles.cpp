#include "nn/nibbles.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "graph/node.hpp"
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

Expr decode_int4(const Expr& code) { return astype(astype(code, int8) << 4 >> 4, float32); }

Expr decode_e2m1(const Expr& code) {
  return Expr(
      make_node(kind::Map{Op::from_e2m1}, float32, code.shape(), {astype(code, float32).node()}));
}

constexpr std::array nibble_formats{NibbleFormat{"int4", 7, encode_int4, decode_int4},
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
  Shape shape = bytes.shape();
  shape.back() *= 2;
  return reshape(stack({decode(bytes & 15), decode(bytes >> 4)}, -1), shape);
}

}  // namespace warpfuse
