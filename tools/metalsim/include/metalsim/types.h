// Metal's scalar and vector types, type traits and limits.
#pragma once

#define METAL_FUNC inline __attribute__((always_inline))
// Without debug information, a fault in a stand-in is reported at the shader line that called it.
#define __STAND_IN inline __attribute__((always_inline, nodebug))

typedef signed char int8_t;
typedef unsigned char uchar, uint8_t;
typedef short int16_t;
typedef unsigned short ushort, uint16_t;
typedef int int32_t;
typedef unsigned int uint, uint32_t;
typedef long int64_t, ptrdiff_t, intptr_t;
typedef unsigned long ulong, uint64_t, size_t, uintptr_t;
typedef _Float16 half;
typedef __bf16 bfloat;

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX 3.402823466e38f
#define FLT_MIN 1.175494351e-38f
#define MAXFLOAT 3.402823466e38f
#define INT_MAX 0x7FFFFFFF
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xFFFFFFFFu

namespace metal {

template <typename T, T Value>
struct integral_constant {
  static constexpr constant T value = Value;
  __STAND_IN constexpr operator T() const thread { return Value; }
};
template <bool Value>
using bool_constant = integral_constant<bool, Value>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool Condition, typename T = void>
struct enable_if {};
template <typename T>
struct enable_if<true, T> {
  using type = T;
};
template <bool Condition, typename T = void>
using enable_if_t = typename enable_if<Condition, T>::type;

template <bool Condition, typename Then, typename Else>
struct conditional {
  using type = Else;
};
template <typename Then, typename Else>
struct conditional<true, Then, Else> {
  using type = Then;
};
template <bool Condition, typename Then, typename Else>
using conditional_t = typename conditional<Condition, Then, Else>::type;

template <typename T>
using remove_cv_t = __remove_cv(T);
#if __METAL_VERSION__ >= 400
// `thread` is the default address space here, and MLX applies this to nothing else.
template <typename T>
using remove_addrspace_t = T;
#endif

#define __TRAIT(name, test)             \
  template <typename T>                 \
  struct name : bool_constant<test> {}; \
  template <typename T>                 \
  constexpr constant bool name##_v = test;
__TRAIT(is_integral, __is_integral(T))
__TRAIT(is_floating_point, __is_floating_point(T))
__TRAIT(is_signed, __is_signed(T))
__TRAIT(is_unsigned, __is_unsigned(T))

#define __RELATION(name, test)          \
  template <typename A, typename B>     \
  struct name : bool_constant<test> {}; \
  template <typename A, typename B>     \
  constexpr constant bool name##_v = test;
__RELATION(is_same, __is_same(A, B))
__RELATION(is_convertible, __is_convertible(A, B))

template <typename T, int N>
using vec = T __attribute__((ext_vector_type(N)));

template <typename T>
struct numeric_limits {
  static_assert(__is_integral(T), "numeric_limits needs a number");
  __STAND_IN static constexpr T max() { return T(~0ul >> (64 - 8 * sizeof(T) + __is_signed(T))); }
  __STAND_IN static constexpr T min() { return T(~max()); }
  __STAND_IN static constexpr T lowest() { return min(); }
};

#define __FLOAT_LIMITS(T, smallest, largest)                         \
  template <>                                                        \
  struct numeric_limits<T> {                                         \
    __STAND_IN static constexpr T min() { return T(smallest); }      \
    __STAND_IN static constexpr T max() { return T(largest); }       \
    __STAND_IN static constexpr T lowest() { return T(-largest); }   \
    __STAND_IN static constexpr T infinity() { return T(INFINITY); } \
    __STAND_IN static constexpr T quiet_NaN() { return T(NAN); }     \
  };
__FLOAT_LIMITS(float, FLT_MIN, FLT_MAX)
__FLOAT_LIMITS(half, 6.103515625e-5f, 65504.0f)
__FLOAT_LIMITS(bfloat, FLT_MIN, 3.38953139e38f)

}  // namespace metal

#define __VECTORS(T)             \
  typedef metal::vec<T, 2> T##2; \
  typedef metal::vec<T, 3> T##3; \
  typedef metal::vec<T, 4> T##4;
__VECTORS(char)
__VECTORS(uchar)
__VECTORS(short)
__VECTORS(ushort)
__VECTORS(int)
__VECTORS(uint)
__VECTORS(long)
__VECTORS(ulong)
__VECTORS(half)
__VECTORS(bfloat)
__VECTORS(float)

template <typename To, typename From>
__STAND_IN constexpr To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  static_assert(!__is_class(To) && !__is_class(From), "as_type takes scalars and vectors only");
  return __builtin_bit_cast(To, value);
}

namespace __metalsim {

template <typename T>
struct Shape {
  using Element = T;
  enum : int { size = 1 };
  __STAND_IN static constexpr T at(T value, int) { return value; }
};
template <typename T, int N>
struct Shape<metal::vec<T, N>> {
  using Element = T;
  enum : int { size = N };
  __STAND_IN static T at(metal::vec<T, N> value, int index) { return value[index]; }
};

template <typename Vector, typename Part>
__STAND_IN void append(thread Vector& vector, thread int& filled, Part part) {
  for (int i = 0; i < Shape<Part>::size; ++i) {
    vector[filled++] = static_cast<typename Shape<Vector>::Element>(Shape<Part>::at(part, i));
  }
}

// Metal's vector constructors, which clang's vectors lack.
template <typename Vector, typename... Parts>
__STAND_IN constexpr Vector construct(Parts... parts) {
  using Element = typename Shape<Vector>::Element;
  constexpr int given = (0 + ... + Shape<Parts>::size);
  if constexpr (Shape<Vector>::size == 1) {
    return Vector(parts...);
  } else if constexpr (given == 1) {
    return (Vector)(static_cast<Element>(parts), ...);
  } else {
    static_assert(given == Shape<Vector>::size, "wrong number of elements for this vector");
    if constexpr (sizeof...(Parts) == given) {
      return Vector{static_cast<Element>(parts)...};
    } else if constexpr (sizeof...(Parts) == 1) {
      return __builtin_convertvector((parts, ...), Vector);
    } else {
      Vector vector{};
      int filled = 0;
      (append(vector, filled, parts), ...);
      return vector;
    }
  }
}

}  // namespace __metalsim
