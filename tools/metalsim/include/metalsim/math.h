// Metal's math and integer functions. As in Apple's headers they are overloads, not templates, so
// that min(int, uint) and exp(1) are ambiguous, and none takes bfloat: MLX's bf16_math.h adds
// those.
#pragma once

#include <metalsim/types.h>

#define __METAL_MAYBE_FAST_MATH__ 0
#define __METAL_FAST_MATH__ 0
#define __METAL_PRECISE_MATH__ 0

// clang-format off
#define __LIBM_UNARY(X) \
  X(acos) X(acosh) X(asin) X(asinh) X(atan) X(atanh) X(ceil) X(cos) X(cosh) X(exp) X(exp2) \
  X(fabs) X(floor) X(log) X(log10) X(log2) X(rint) X(round) X(sin) X(sinh) X(sqrt) X(tan) \
  X(tanh) X(trunc)
#define __LIBM_BINARY(X) X(atan2) X(copysign) X(fmax) X(fmin) X(fmod) X(nextafter) X(pow)
// MLX's bfloat wrappers name these. A shader that reaches one is refused when it is loaded.
#define __NOT_SIMULATED(X) \
  X(cospi) X(exp10) X(fmax3) X(fmedian3) X(fmin3) X(fract) X(frexp) X(powr) X(sinpi) X(tanpi)
// clang-format on

// The compiler built-ins under Apple's functions, which MLX calls directly.
#define __UNARY_BUILTIN(name) \
  __STAND_IN float __metal_##name(float x, int) { return __builtin_##name##f(x); }
#define __BINARY_BUILTIN(name) \
  __STAND_IN float __metal_##name(float x, float y, int = 0) { return __builtin_##name##f(x, y); }
#define __MISSING_BUILTIN(name)    \
  template <typename... Arguments> \
  float __metal_##name(Arguments...);
__LIBM_UNARY(__UNARY_BUILTIN)
__LIBM_BINARY(__BINARY_BUILTIN)
__NOT_SIMULATED(__MISSING_BUILTIN)
__STAND_IN float __metal_rsqrt(float x, int) { return 1.0f / __builtin_sqrtf(x); }
__STAND_IN float __metal_divide(float x, float y, int) { return x / y; }
__STAND_IN float __metal_ldexp(float x, int power, int) { return __builtin_ldexpf(x, power); }
__STAND_IN float __metal_fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }

#define __UNARY(T, name, builtin) \
  __STAND_IN T name(T x) { return T(__metal_##builtin(x, 0)); }
#define __BINARY(T, name, builtin) \
  __STAND_IN T name(T x, T y) { return T(__metal_##builtin(x, y, 0)); }
#define __UNARY_float(name) __UNARY(float, name, name)
#define __UNARY_half(name) __UNARY(half, name, name)
#define __BINARY_float(name) __BINARY(float, name, name)
#define __BINARY_half(name) __BINARY(half, name, name)

#define __FLOAT_FUNCTIONS(T)                                                   \
  __LIBM_UNARY(__UNARY_##T)                                                    \
  __LIBM_BINARY(__BINARY_##T)                                                  \
  __UNARY(T, abs, fabs)                                                        \
  __UNARY(T, rsqrt, rsqrt)                                                     \
  __BINARY(T, divide, divide)                                                  \
  __BINARY(T, max, fmax)                                                       \
  __BINARY(T, min, fmin)                                                       \
  __STAND_IN T clamp(T x, T low, T high) { return fmin(fmax(x, low), high); }  \
  __STAND_IN T ldexp(T x, int power) { return T(__metal_ldexp(x, power, 0)); } \
  __STAND_IN T fma(T x, T y, T z) { return __builtin_elementwise_fma(x, y, z); }

#define __CLASSIFY(T)                                                    \
  __STAND_IN bool isnan(T x) { return __builtin_isnan(float(x)); }       \
  __STAND_IN bool isinf(T x) { return __builtin_isinf(float(x)); }       \
  __STAND_IN bool isfinite(T x) { return __builtin_isfinite(float(x)); } \
  __STAND_IN bool signbit(T x) { return __builtin_signbit(float(x)); }   \
  __STAND_IN T select(T no, T yes, bool condition) { return condition ? yes : no; }

// Not constexpr, because Apple's are not.
#define __INTEGER_FUNCTIONS(T, Unsigned)                                               \
  __STAND_IN T min(T x, T y) { return y < x ? y : x; }                                 \
  __STAND_IN T max(T x, T y) { return y > x ? y : x; }                                 \
  __STAND_IN T clamp(T x, T low, T high) { return min(max(x, low), high); }            \
  __STAND_IN T abs(T x) { return x < 0 ? T(-x) : x; }                                  \
  __STAND_IN T select(T no, T yes, bool condition) { return condition ? yes : no; }    \
  __STAND_IN T popcount(T x) { return T(__builtin_popcountg(Unsigned(x))); }           \
  __STAND_IN T clz(T x) { return T(__builtin_clzg(Unsigned(x), int(8 * sizeof(T)))); } \
  __STAND_IN T ctz(T x) { return T(__builtin_ctzg(Unsigned(x), int(8 * sizeof(T)))); }

#define __PER_ELEMENT(name)                                      \
  template <typename T, int N, typename... Others>               \
  __STAND_IN vec<T, N> name(vec<T, N> x, Others... others) {     \
    static_assert(N <= 4, "no overload for so long a vector");   \
    for (int i = 0; i < N; ++i) x[i] = name(x[i], others[i]...); \
    return x;                                                    \
  }

namespace metal {

__FLOAT_FUNCTIONS(float)
__FLOAT_FUNCTIONS(half)
__CLASSIFY(float)
__CLASSIFY(half)
__INTEGER_FUNCTIONS(char, uchar)
__INTEGER_FUNCTIONS(uchar, uchar)
__INTEGER_FUNCTIONS(short, ushort)
__INTEGER_FUNCTIONS(ushort, ushort)
__INTEGER_FUNCTIONS(int, uint)
__INTEGER_FUNCTIONS(uint, uint)
__INTEGER_FUNCTIONS(long, ulong)
__INTEGER_FUNCTIONS(ulong, ulong)
__PER_ELEMENT(abs)
__PER_ELEMENT(clamp)
__PER_ELEMENT(fma)
__PER_ELEMENT(max)
__PER_ELEMENT(min)

template <int N>
__STAND_IN float dot(vec<float, N> x, vec<float, N> y) {
  static_assert(N <= 4, "no overload for so long a vector");
  float sum = x[0] * y[0];
  for (int i = 1; i < N; ++i) sum += x[i] * y[i];
  return sum;
}

namespace fast {
__FLOAT_FUNCTIONS(float)
}
namespace precise {
__FLOAT_FUNCTIONS(float)
}

}  // namespace metal
