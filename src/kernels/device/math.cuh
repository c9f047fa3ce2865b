// The scalar operations that C++ lacks or defines otherwise than NumPy. Each takes any of the
// compute types that its row in graph/ops.cpp allows. Integers wrap, and nothing is undefined.
#pragma once

#include "formats.cuh"

namespace wf {

template <class T>
constexpr bool is_floating = is_same<T, float> || is_same<T, double>;

/// The type in which T's arithmetic cannot overflow: floats as they are, integers unsigned.
template <class T>
WF_DEVICE auto wrapping(T x) {
  if constexpr (is_floating<T>) {
    return x;
  } else {
    return static_cast<Bits<decltype(+x)>>(x);
  }
}

/// A float becomes an integer by truncation; it saturates, and NaN gives 0.
template <class To, class From>
WF_DEVICE To convert(From x) {
  if constexpr (is_same<From, double> && is_same<To, int>) {
    const int truncated = truncate_to_int(x);  // comparing doubles is slow
    return x != x ? 0 : truncated;
  } else if constexpr (is_floating<From> && !is_floating<To> && !is_same<To, bool>) {
    constexpr bool is_signed = !is_same<To, unsigned char>;
    constexpr auto highest = static_cast<To>(~0ULL >> (64 - 8 * sizeof(To) + is_signed));
    constexpr auto lowest = static_cast<To>(~highest);
    if (x != x) return 0;
    if (x >= static_cast<From>(highest)) return highest;
    if (x <= static_cast<From>(lowest)) return lowest;
  }
  return static_cast<To>(x);
}

// ---- Arithmetic

template <class T>
WF_DEVICE T add(T a, T b) {
  return static_cast<T>(wrapping(a) + wrapping(b));
}
template <class T>
WF_DEVICE T subtract(T a, T b) {
  return static_cast<T>(wrapping(a) - wrapping(b));
}
template <class T>
WF_DEVICE T multiply(T a, T b) {
  return static_cast<T>(wrapping(a) * wrapping(b));
}
template <class T>
WF_DEVICE T negative(T x) {
  return subtract<T>(0, x);
}
template <class T>
WF_DEVICE T absolute(T x) {
  return x > 0 ? x : negative(x);
}
template <class T>
WF_DEVICE T sign(T x) {
  return x != x ? x : static_cast<T>((x > 0) - (0 > x));
}

template <class T>
WF_DEVICE T maximum(T a, T b) {
  if constexpr (is_same<T, float>) return max_nan(a, b);
  if constexpr (is_same<T, double>) return a != a || b != b ? a + b : fmax(a, b);
  return a > b ? a : b;
}
template <class T>
WF_DEVICE T minimum(T a, T b) {
  if constexpr (is_same<T, float>) return min_nan(a, b);
  if constexpr (is_same<T, double>) return a != a || b != b ? a + b : fmin(a, b);
  return a < b ? a : b;
}

/// Whether truncating division, which left `rest`, rounded up and not down.
template <class T>
WF_DEVICE bool rounded_up(T rest, T divisor) {
  return rest != 0 && (0 > rest) != (0 > divisor);
}

/// Has the sign of `b`. An integer divided by zero gives zero, here and in floor_divide.
template <class T>
WF_DEVICE T floor_remainder(T a, T b) {
  if constexpr (is_floating<T>) {
    const T rest = fmod(a, b);
    return copysign(rounded_up(rest, b) ? rest + b : rest, b);
  } else {
    if (b == 0 || +b == -1) return 0;  // the lowest integer over -1 would overflow
    const T rest = a % b;
    return rounded_up(rest, b) ? rest + b : rest;
  }
}

template <class T>
WF_DEVICE T floor_divide(T a, T b) {
  if constexpr (is_floating<T>) {
    if (b == 0) return a / b;
    // Flooring a / b would be wrong where the quotient rounds up to a whole number.
    const T rest = fmod(a, b);
    const T nearly_whole = (a - rest) / b - (rounded_up(rest, b) ? 1 : 0);
    const T below = floor(nearly_whole);
    return copysign(nearly_whole - below > static_cast<T>(0.5) ? below + 1 : below, a / b);
  } else {
    if (b == 0 || +b == -1) return multiply(a, b);
    return a / b - (rounded_up<T>(a % b, b) ? 1 : 0);
  }
}

/// A negative exponent gives the truncated fraction.
template <class T>
WF_DEVICE T integer_power(T base, T exponent) {
  if (0 > exponent && absolute(base) != 1) return 0;
  T result = 1;
  for (auto bits = wrapping(exponent); bits != 0; bits >>= 1) {
    if (bits & 1) result = multiply(result, base);
    base = multiply(base, base);
  }
  return result;
}

/// CUDA's hypot can round the largest double up to infinity, even when the other side adds nothing.
template <class T>
WF_DEVICE T hypotenuse(T a, T b) {
  const T longer = maximum<T>(fabs(a), fabs(b));
  return minimum<T>(fabs(a), fabs(b)) < longer * 0x1p-32F ? longer : hypot(a, b);
}

template <class T>
WF_DEVICE T logaddexp(T a, T b) {
  const T gap = a == b ? 0 : fabs(a - b);  // equal infinities have no difference
  return maximum(a, b) + log1p(exp(-gap));
}

/// Squaring e^(x/2) keeps subnormal results, which bfloat16 can show, for one more multiply.
WF_DEVICE float fast_exp(float x) {
  const float root = fast_exp2(x * 0.72134752F);
  return root * root;
}

/// Scales the divisor so that neither it nor its reciprocal is subnormal. All but two multiplies
/// depend on `b` alone, so the compiler hoists them when a whole row shares a divisor.
WF_DEVICE float fast_divide(float a, float b) {
  const float scale = fabsf(b) < 0x1p-126F ? 0x1p24F : fabsf(b) > 0x1p126F ? 0.25F : 1.0F;
  return a * scale * fast_reciprocal(b * scale);
}

/// Multiplies by 1 / b in two parts, which have 43 bits between them. So it rounds as a division
/// does, unless b has over 16 bits and the quotient is all but halfway between two floats.
WF_DEVICE float fast_divide_by_shared(float a, float b) {
  // Scaling never takes b past 1, so a stays in range if the quotient does.
  const float scale = fabsf(b) < 0x1p-64F ? 0x1p64F : fabsf(b) > 0x1p64F ? 0x1p-64F : 1.0F;
  const float inverse = fast_reciprocal(b * scale);
  const float high = inverse * (1 - 0x1p-22F);   // so that both parts have one sign
  const float rest = fmaf(-high, b * scale, 1);  // NaN if b is zero or infinite
  return fmaf(a * scale, high, a * scale * (inverse * fmaxf(rest, 0x1p-26F)));
}

/// a / (1 + e^(b slope + offset)). With both sides quartered, no reciprocal that matters is
/// subnormal.
WF_DEVICE float fast_logistic(float a, float b, float slope = 1, float offset = 0) {
  const float exponent = fmaf(b, slope * 1.44269504F, fmaf(offset, 1.44269504F, -2.0F));
  return 0.25F * a * fast_reciprocal(0.25F + fast_exp2(exponent));
}

/// first + x (second + x (...)), by Horner's rule.
WF_DEVICE float polynomial(float x, float first, auto... rest) {
  if constexpr (sizeof...(rest) > 0) return fmaf(x, polynomial(x, rest...), first);
  return first;
}

/// These functions take a series near zero, where their closed forms cancel.
WF_DEVICE float series_or(float x, float series, float closed) {
  return fabsf(x) < 0.125F ? series : closed;
}

WF_DEVICE float fast_tanh(float x) {
  return series_or(x, x * polynomial(x * x, 1, -1.0F / 3, 2.0F / 15),
                   fmaf(fast_reciprocal(1 + fast_exp2(x * 2.88539008F)), -2.0F, 1.0F));
}

WF_DEVICE float fast_expm1(float x) {
  return series_or(x, x * polynomial(x, 1, 0.5F, 1.0F / 6, 1.0F / 24, 1.0F / 120),
                   fast_exp2(x * 1.44269504F) - 1);
}

/// log(whole), where whole is 1 + x.
WF_DEVICE float fast_log_of_sum(float x, float whole) {
  return series_or(x, x * polynomial(x, 1, -0.5F, 1.0F / 3, -0.25F, 0.2F, -1.0F / 6),
                   fast_log2(whole) * 0.693147181F);
}
WF_DEVICE float fast_log(float x) { return fast_log_of_sum(x - 1, x); }
WF_DEVICE float fast_log1p(float x) { return fast_log_of_sum(x, 1 + x); }

/// The polynomial is a minimax fit of log2(erfc(x)) / x, weighted by its effect on erf.
WF_DEVICE float fast_erf(float x) {
  const float slope =
      polynomial(fabsf(x), -1.62790984F, -0.918402702F, -0.148536826F, 0.0283624248F,
                 -8.89767317e-4F, -1.42292693e-3F, 4.25865927e-4F, -4.30498226e-5F);
  return series_or(x, x * polynomial(x * x, 1.12837917F, -0.376126389F, 0.112837917F),
                   copysignf(1 - fast_exp2(fabsf(x) * slope), x));
}

// ---- Bits. A negative or too large count shifts every bit out.

template <class T>
WF_DEVICE T invert(T x) {
  return static_cast<T>(x ^ static_cast<T>(-1));
}
template <class T>
WF_DEVICE T shift_left(T x, T count) {
  return wrapping(count) < 8 * sizeof(T) ? static_cast<T>(wrapping(x) << count) : 0;
}
template <class T>
WF_DEVICE T shift_right(T x, T count) {
  return wrapping(count) < 8 * sizeof(T) ? x >> count : 0 > x ? -1 : 0;
}

/// `Width` bits of a word as a float, in two instructions: they become digits of a float whose
/// units lie where they do. That is half of what shifts and a conversion take.
template <int First, int Width, bool Signed, class T>
WF_DEVICE float field_as_float(T word) {
  constexpr int place = First % 16;
  constexpr unsigned mask = ((1U << Width) - 1) << place;
  constexpr unsigned zero = (150U - place) << 23 | unsigned{Signed} << (place + Width - 1);
  const auto half = static_cast<unsigned>(static_cast<Bits<T>>(word) >> (First - place));
  return bit_cast<float>(mask_and_flip<mask, zero>(half)) - bit_cast<float>(zero);
}

/// One multiplication puts the code's sign in a float's, and its other bits over the last two of
/// the exponent and the first of the mantissa. That float is too small by its bias.
WF_DEVICE float from_e2m1(float code) {
  const unsigned twice = bit_cast<unsigned>(code + 0x1p23F) * (1U << 28 | 1U << 22);
  return bit_cast<float>(twice & 0x81c00000U) * 0x1p126F;
}

struct RandomBlock {
  unsigned words[4];
};

/// The fewest with which Philox passes BigCrush. Attention draws for every score, so they count.
constexpr int dropout_rounds = 7;

/// Philox 4x32. The compiler keeps its words in 64 bits, which adds an instruction to each product,
/// unless they are `Opaque`. But then it cannot merge equal calls.
template <bool Opaque = false>
WF_DEVICE RandomBlock random_block(unsigned long long seed, unsigned long long counter,
                                   unsigned long long number, int rounds = 10) {
  unsigned x = number, y = number >> 32, z = counter, w = counter >> 32;
  unsigned key_low = seed, key_high = seed >> 32;
  WF_UNROLL for (int i = 0; i < rounds; ++i) {
    if (Opaque && i > 0) x = opaque(x), z = opaque(z);
    const unsigned long long first = 0xD2511F53ULL * x, second = 0xCD9E8D57ULL * z;
    x = static_cast<unsigned>(second >> 32) ^ y ^ key_low;
    z = static_cast<unsigned>(first >> 32) ^ w ^ key_high;
    y = static_cast<unsigned>(second);
    w = static_cast<unsigned>(first);
    key_low += 0x9E3779B9U;
    key_high += 0xBB67AE85U;
  }
  return {x, y, z, w};
}

/// Four neighbouring positions are the four words of one block.
WF_DEVICE unsigned random_bits(unsigned long long seed, unsigned long long counter,
                               unsigned long long position, int rounds = 10) {
  const auto [words] = random_block(seed, counter, position >> 2, rounds);
  return position & 2 ? (position & 1 ? words[3] : words[2]) : (position & 1 ? words[1] : words[0]);
}

/// The same for `Size` positions from a multiple of four.
template <int Size>
struct RandomWords {
  RandomBlock blocks[Size / 4];

  WF_DEVICE RandomWords(unsigned long long seed, unsigned long long counter,
                        unsigned long long first) {
    WF_UNROLL for (int i = 0; i < Size / 4; ++i) blocks[i] =
        random_block(seed, counter, first / 4 + i);
  }
  WF_DEVICE unsigned operator[](int i) const { return blocks[i / 4].words[i % 4]; }
};

}  // namespace wf
