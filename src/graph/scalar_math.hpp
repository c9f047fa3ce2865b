// The scalar operations that C++ lacks or defines otherwise than NumPy, for the CPU. T is float,
// double or int64. They are written apart from the device's, so that each checks the other.
#pragma once

#include <array>
#include <cmath>
#include <concepts>
#include <cstdint>

namespace warpfuse::scalar {

using Integer = std::int64_t;

/// Integer arithmetic is done unsigned, where overflow wraps.
constexpr std::uint64_t wraps(Integer x) { return x; }
constexpr auto wraps(std::floating_point auto x) { return x; }

template <class T>
T maximum(T a, T b) {
  if (a == b) return std::signbit(a) ? b : a;
  return a > b || std::isnan(a) ? a : b;
}
template <class T>
T minimum(T a, T b) {
  if (a == b) return std::signbit(a) ? a : b;
  return a < b || std::isnan(a) ? a : b;
}

template <class T>
T sign(T x) {
  if (x == 0) return 0;
  return std::isnan(x) ? x : std::copysign(1.0, x);
}

template <class T>
struct Division {
  T quotient, remainder;
};

/// Python's divmod, but for zeros where the divisor is zero.
inline Division<Integer> divmod(Integer a, Integer b) {
  if (b == 0) return {0, 0};
  if (b == -1) return {static_cast<Integer>(-wraps(a)), 0};
  if (a % b != 0 && (a < 0) != (b < 0)) return {a / b - 1, a % b + b};
  return {a / b, a % b};
}

template <std::floating_point T>
Division<T> divmod(T a, T b) {
  T remainder = std::fmod(a, b);
  if (b == 0) return {a / b, remainder};
  T quotient = (a - remainder) / b;  // whole, but for rounding errors
  if (remainder != 0 && (remainder < 0) != (b < 0)) {
    remainder += b;
    quotient -= 1;
  }
  const T whole = std::floor(quotient);
  return {std::copysign(whole + (quotient - whole > 0.5 ? 1 : 0), a / b),
          std::copysign(remainder, b)};
}

inline Integer power(Integer base, Integer exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  std::uint64_t result = 1;
  for (std::uint64_t square = base, rest = exponent; rest > 0; rest /= 2, square *= square) {
    if (rest % 2 == 1) result *= square;
  }
  return static_cast<Integer>(result);
}
template <std::floating_point T>
T power(T base, T exponent) {
  return std::pow(base, exponent);
}

template <class T>
T logaddexp(T a, T b) {
  if (a == b) return a + std::log(T{2});
  return maximum(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

inline Integer shift_left(Integer x, Integer count) { return wraps(count) < 64 ? x << count : 0; }
inline Integer shift_right(Integer x, Integer count) {
  return x >> (wraps(count) < 64 ? count : 63);
}

/// Of a sign and the number of a magnitude.
inline float from_e2m1(int code) {
  constexpr std::array magnitudes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  return (code & 8) != 0 ? -magnitudes[code & 7] : magnitudes[code & 7];
}

/// The fewest with which Philox passes BigCrush. math.cuh has the same.
constexpr int dropout_rounds = 7;

/// Philox 4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), keyed by `seed`.
inline Integer random_bits(std::uint64_t seed, std::uint64_t counter, std::uint64_t position,
                           std::uint32_t rounds = 10) {
  const auto low = [](std::uint64_t x) { return static_cast<std::uint32_t>(x); };
  const auto high = [&](std::uint64_t x) { return low(x >> 32); };
  std::array words = {low(position / 4), high(position / 4), low(counter), high(counter)};
  for (std::uint32_t round = 0; round < rounds; ++round) {
    const std::uint64_t p = words[0] * 0xD2511F53ULL;
    const std::uint64_t q = words[2] * 0xCD9E8D57ULL;
    words = {high(q) ^ words[1] ^ (low(seed) + round * 0x9E3779B9U), low(q),
             high(p) ^ words[3] ^ (high(seed) + round * 0xBB67AE85U), low(p)};
  }
  return words[position % 4];
}

}  // namespace warpfuse::scalar
