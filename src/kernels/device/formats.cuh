// How each type is held in memory (as Bits) and in registers (as Value).
#pragma once

#include "hardware.cuh"

namespace wf {

template <class To, class From>
WF_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <bool First, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
/// As `std::conditional_t`, since kernels include no standard header.
template <bool First, class A, class B>
using Select = typename Choice<First, A, B>::Type;

template <class A, class B>
constexpr bool is_same = false;
template <class T>
constexpr bool is_same<T, T> = true;

template <int Bytes>
using UnsignedOf = Select<Bytes <= 2, Select<Bytes == 1, unsigned char, unsigned short>,
                          Select<Bytes == 4, unsigned, unsigned long long>>;
template <class T>
using Bits = UnsignedOf<sizeof(T)>;

template <class T>
struct Format {
  using Value = T;
  static constexpr MmaType mma_type = MmaType::int8;  // the one plain type that wgmma takes
  static WF_DEVICE T decode(Bits<T> bits) { return bit_cast<T>(bits); }
  static WF_DEVICE Bits<T> encode(T value) { return bit_cast<Bits<T>>(value); }
};

template <>
struct Format<bool> {
  using Value = bool;
  static WF_DEVICE bool decode(unsigned char bits) { return bits != 0; }
  static WF_DEVICE unsigned char encode(bool value) { return value ? 1 : 0; }
};

template <bool IsBf16>
struct Half {
  unsigned short bits;
};
using bfloat16 = Half<true>;
using float16 = Half<false>;

template <bool IsBf16>
struct Format<Half<IsBf16>> {
  using Value = float;
  static constexpr MmaType mma_type = IsBf16 ? MmaType::bfloat16 : MmaType::float16;
  static WF_DEVICE float decode(Select<IsBf16, unsigned, unsigned short> bits) {
    return IsBf16 ? bit_cast<float>(unsigned{bits} << 16) : from_float16(bits);
  }
  static WF_DEVICE unsigned encode_pair(float low, float high) {
    return IsBf16 ? to_bfloat16_pair(low, high) : to_float16_pair(low, high);
  }
  static WF_DEVICE unsigned short encode(float value) { return encode_pair(value, 0); }
};

template <int MantissaBits>
struct float8 {
  unsigned char bits;
};
using float8_e4m3fn = float8<3>;
using float8_e5m2 = float8<2>;

/// In plain arithmetic for Ampere, which has no FP8 conversions, and for e5m2, whose infinities
/// they would lose.
template <int MantissaBits>
struct Format<float8<MantissaBits>> {
  using Value = float;
  static constexpr MmaType mma_type = MantissaBits == 3 ? MmaType::e4m3 : MmaType::e5m2;
  static constexpr bool has_infinity = MantissaBits == 2;
  static constexpr int shift = 23 - MantissaBits;
  static constexpr unsigned largest = has_infinity ? 0x7b : 0x7e;
  /// An FP8 pattern laid over a float's exponent and mantissa reads this many times too small.
  static constexpr float rebias = has_infinity ? 0x1p112F : 0x1p120F;

  static WF_DEVICE float decode(unsigned bits) {
    if constexpr (has_infinity) return from_float16(bits << 8);
    if constexpr (converts_e4m3) return from_float16(float16_pair_from_e4m3(bits));
    const unsigned magnitude = bits & 0x7fU;
    const auto finite = bit_cast<unsigned>(bit_cast<float>(magnitude << shift) * rebias);
    return bit_cast<float>((magnitude > largest ? 0x7fc00000U : finite) | (bits & 0x80U) << 24);
  }

  static WF_DEVICE unsigned char encode(float value) {
    if constexpr (converts_e4m3 && !has_infinity) return to_e4m3_pair(value, 0);
    const unsigned sign = bit_cast<unsigned>(value) >> 24 & 0x80U;
    const float magnitude = fabsf(value);
    if (value != value) return 0x7f;
    if (has_infinity && magnitude > 0x1.fffffep127F) return sign | (largest + 1);
    const float clamped = fminf(magnitude, decode(largest));
    // Adding a power of two whose last place is FP8's last place rounds to nearest even.
    const auto binade = bit_cast<float>(bit_cast<unsigned>(clamped) & 0x7f800000U);
    const float rounder = fmaxf(binade, 0x1p-126F * rebias) * static_cast<float>(1 << shift);
    const float rounded = (clamped + rounder) - rounder;
    return sign | bit_cast<unsigned>(rounded * (1 / rebias)) >> shift;
  }
};

template <class T>
using Value = typename Format<T>::Value;

/// The nearest float that T can hold.
template <class T>
WF_DEVICE float round_to(float value) {
  // The high half of a pair is already in a float's place, which saves the shift.
  if constexpr (is_same<T, bfloat16>) return bit_cast<float>(to_bfloat16_pair(0, value));
  return Format<T>::decode(Format<T>::encode(value));
}

/// Two neighbouring FP8 values as a pair of 16-bit floats, which hold them exactly.
template <class To, class From>
WF_DEVICE unsigned widen_pair(unsigned short bits) {
  if constexpr (converts_e4m3 && is_same<From, float8_e4m3fn>) {
    const unsigned halves = float16_pair_from_e4m3(bits);
    if constexpr (is_same<To, float16>) return halves;
    return Format<To>::encode_pair(from_float16(halves), from_float16(halves >> 16));
  } else {
    return Format<To>::encode_pair(Format<From>::decode(bits & 0xff),
                                   Format<From>::decode(bits >> 8));
  }
}

}  // namespace wf
