// The math that NVRTC knows with no header, from the C library. Declaring it here is much quicker
// than including <cmath>.
#pragma once

// exp(double), expf(float), and the overload exp(float), which is expf by another name.
#define WF_FROM_LIBM(name, PARAMETERS)                  \
  extern "C" double name(PARAMETERS(double)) noexcept;  \
  extern "C" float name##f(PARAMETERS(float)) noexcept; \
  float name(PARAMETERS(float)) noexcept asm(#name "f");
#define WF_FOUR_FROM_LIBM(P, a, b, c, d) \
  WF_FROM_LIBM(a, P) WF_FROM_LIBM(b, P) WF_FROM_LIBM(c, P) WF_FROM_LIBM(d, P)
#define WF_ONE(T) T
#define WF_TWO(T) T, T
#define WF_THREE(T) T, T, T

WF_FOUR_FROM_LIBM(WF_ONE, acos, acosh, asin, asinh)
WF_FOUR_FROM_LIBM(WF_ONE, atan, atanh, cbrt, ceil)
WF_FOUR_FROM_LIBM(WF_ONE, cos, cosh, erf, erfc)
WF_FOUR_FROM_LIBM(WF_ONE, exp, exp2, expm1, fabs)
WF_FOUR_FROM_LIBM(WF_ONE, floor, lgamma, log, log10)
WF_FOUR_FROM_LIBM(WF_ONE, log1p, log2, nearbyint, rint)
WF_FOUR_FROM_LIBM(WF_ONE, round, sin, sinh, sqrt)
WF_FOUR_FROM_LIBM(WF_ONE, tan, tanh, tgamma, trunc)
WF_FOUR_FROM_LIBM(WF_TWO, atan2, copysign, fmax, fmin)
WF_FOUR_FROM_LIBM(WF_TWO, fmod, hypot, nextafter, pow)
WF_FROM_LIBM(fma, WF_THREE)

#define memcpy __builtin_memcpy
inline bool isnan(double x) { return __builtin_isnan(x); }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool signbit(double x) { return __builtin_signbit(x); }
