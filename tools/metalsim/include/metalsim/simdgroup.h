// Barriers, SIMD-group functions and SIMD-group matrices.
#pragma once

#include <metalsim/core.h>
#include <metalsim/math.h>
#include <metalsim/types.h>

namespace __metalsim {

// Apple's SIMD-group functions refuse bool, bfloat and 64-bit integers.
template <typename T, typename Element = typename Shape<T>::Element>
using IfSimdType = metal::enable_if_t<__is_arithmetic(Element) && sizeof(Element) <= 4 &&
                                          !__is_same(Element, bool) && !__is_same(Element, bfloat),
                                      T>;

template <typename T>
struct Shuffle {
  T given, taken;
  int source;

  __STAND_IN static void combine(thread void* const* operands, int lanes) {
    for (int lane = 0; lane < lanes; ++lane) {
      thread Shuffle& own = *static_cast<thread Shuffle*>(operands[lane]);
      if (own.source >= lanes) metalsim_absent_lane(own.source);
      own.taken = static_cast<thread Shuffle*>(operands[own.source])->given;
    }
  }
};

template <typename T>
__STAND_IN T shuffle(T value, int source) {
  Shuffle<T> operands{value, value, source};
  metalsim_collective(Shuffle<T>::combine, &operands);
  return operands.taken;
}

// A lane whose neighbour lies outside the SIMD group keeps its own value.
__STAND_IN int neighbour(int distance) {
  const int lane = metalsim_lane();
  return uint(lane + distance) < simd_width ? lane + distance : lane;
}

enum class Span { all, inclusive, exclusive };

template <typename T, typename Operation, Span Kind>
__STAND_IN void combine_fold(thread void* const* operands, int lanes) {
  T total = T(Operation::first_exclusive);
  for (int lane = 0; lane < lanes; ++lane) {
    thread T& own = *static_cast<thread T*>(operands[lane]);
    const T before = total;
    total = lane == 0 ? own : Operation::apply(total, own);
    own = Kind == Span::exclusive ? before : total;
  }
  if (Kind != Span::all) return;
  for (int lane = 0; lane < lanes; ++lane) *static_cast<thread T*>(operands[lane]) = total;
}

template <typename Operation, Span Kind, typename T>
__STAND_IN T fold(T value) {
  metalsim_collective(combine_fold<T, Operation, Kind>, &value);
  return value;
}

#define __OPERATION(Name, first, result)    \
  struct Name {                             \
    enum : int { first_exclusive = first }; \
    template <typename T>                   \
    __STAND_IN static T apply(T a, T b) {   \
      return T(result);                     \
    }                                       \
  };
__OPERATION(Sum, 0, a + b)
__OPERATION(Product, 1, (a * b))
__OPERATION(Max, 0, metal::max(a, b))
__OPERATION(Min, 0, metal::min(a, b))
__OPERATION(Or, 0, a | b)
__OPERATION(And, 0, (a & b))

}  // namespace __metalsim

// Each function is also defined as the compiler built-in under it, which MLX calls directly.
#define __SHUFFLE(name, source)                                        \
  template <typename T>                                                \
  __STAND_IN T __metal_##name(T value, ushort operand) {               \
    return __metalsim::shuffle(value, source);                         \
  }                                                                    \
  namespace metal {                                                    \
  template <typename T>                                                \
  __STAND_IN __metalsim::IfSimdType<T> name(T value, ushort operand) { \
    return __metal_##name(value, operand);                             \
  }                                                                    \
  }
__SHUFFLE(simd_shuffle, operand)
__SHUFFLE(simd_broadcast, operand)
__SHUFFLE(simd_shuffle_xor, metalsim_lane() ^ operand)
__SHUFFLE(simd_shuffle_up, __metalsim::neighbour(-operand))
__SHUFFLE(simd_shuffle_down, __metalsim::neighbour(operand))
__SHUFFLE(simd_shuffle_rotate_up, (metalsim_lane() - operand) & 31)
__SHUFFLE(simd_shuffle_rotate_down, (metalsim_lane() + operand) & 31)

#define __FOLD(name, Operation, span)                                              \
  template <typename T>                                                            \
  __STAND_IN T __metal_##name(T value) {                                           \
    return __metalsim::fold<__metalsim::Operation, __metalsim::Span::span>(value); \
  }                                                                                \
  namespace metal {                                                                \
  template <typename T>                                                            \
  __STAND_IN __metalsim::IfSimdType<T> name(T value) {                             \
    return __metal_##name(value);                                                  \
  }                                                                                \
  }
__FOLD(simd_sum, Sum, all)
__FOLD(simd_product, Product, all)
__FOLD(simd_max, Max, all)
__FOLD(simd_min, Min, all)
__FOLD(simd_or, Or, all)
__FOLD(simd_and, And, all)
__FOLD(simd_prefix_inclusive_sum, Sum, inclusive)
__FOLD(simd_prefix_exclusive_sum, Sum, exclusive)
__FOLD(simd_prefix_inclusive_product, Product, inclusive)
__FOLD(simd_prefix_exclusive_product, Product, exclusive)

__STAND_IN ushort __metal_get_thread_index_in_simdgroup(ushort) { return metalsim_lane(); }
__STAND_IN ushort __metal_get_simdgroup_size(ushort) { return __metalsim::simd_width; }

// MLX's headers name these. A shader that reaches one is refused when it is loaded.
template <typename T>
T __metal_simd_xor(T);
template <typename T>
T __metal_simd_shuffle_and_fill_up(T, T, ushort, ushort);
template <typename T>
T __metal_simd_shuffle_and_fill_down(T, T, ushort, ushort);

namespace metal {

template <typename T>
__metalsim::IfSimdType<T> simd_shuffle_and_fill_up(T, T, ushort);
template <typename T>
__metalsim::IfSimdType<T> quad_sum(T);

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };

__STAND_IN constexpr mem_flags operator|(mem_flags a, mem_flags b) {
  return mem_flags(int(a) | int(b));
}
__STAND_IN void threadgroup_barrier(mem_flags flags) { metalsim_threadgroup_barrier(int(flags)); }
__STAND_IN void simdgroup_barrier(mem_flags flags) { metalsim_simdgroup_barrier(int(flags)); }

class simd_vote {
 public:
  typedef ulong vote_t;
  __STAND_IN explicit constexpr simd_vote(vote_t votes = 0) thread : __votes(votes) {}
  __STAND_IN explicit constexpr operator vote_t() const thread { return __votes; }

 private:
  vote_t __votes;
};

__STAND_IN simd_vote simd_ballot(bool vote) {
  return simd_vote(simd_or(uint(vote) << metalsim_lane()));
}
__STAND_IN bool simd_any(bool vote) { return simd_or(uint(vote)); }
__STAND_IN bool simd_all(bool vote) { return simd_and(uint(vote)); }

template <typename T, int Columns, int Rows = Columns>
class simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8, "SIMD-group matrices are 8 x 8");
  static_assert(__is_floating_point(T), "SIMD-group matrices hold floating point");

  // Apple's is a vector of all 64 elements, so a lane's two are reached by index or by a cast.
  struct alignas(vec<T, 2>) __Storage {
    T __own[2];
    __STAND_IN thread T& operator[](int index) thread { return __own[index]; }
  };
  __Storage __elements;

 public:
  __STAND_IN thread __Storage& thread_elements() thread { return __elements; }
  __STAND_IN thread vec<T, 2>& __pair() thread {
    return reinterpret_cast<thread vec<T, 2>&>(__elements);
  }
};

template <typename R, typename A, typename B, typename C>
__STAND_IN void simdgroup_multiply_accumulate(thread simdgroup_matrix<R, 8, 8>& result,
                                              simdgroup_matrix<A, 8, 8> a,
                                              simdgroup_matrix<B, 8, 8> b,
                                              simdgroup_matrix<C, 8, 8> c) {
  // In the order of SimdgroupOperands.
  float2 operands[] = {float2(a.__pair()), float2(b.__pair()), float2(c.__pair())};
  metalsim_collective(metalsim_simdgroup_multiply, operands);
  result.__pair() = vec<R, 2>(operands[2]);
}

}  // namespace metal
