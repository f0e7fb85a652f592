// Metal's 32-bit atomics. Only relaxed order exists in the language versions that we support.
#pragma once

#include <metalsim/core.h>
#include <metalsim/types.h>

namespace metal {

enum memory_order { memory_order_relaxed };

template <typename T>
struct atomic {
  static_assert(sizeof(T) == 4, "only 32-bit atomics are simulated");
  atomic() = default;
  atomic(const thread atomic&) = delete;
  void operator=(const thread atomic&) = delete;

 private:
  T __value;
};
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;

// Fibers switch only at barriers and SIMD operations, so plain accesses are indivisible.
#define __ATOMIC_WORD(use) \
  (*static_cast<thread T*>(metalsim_atomic(ulong(object), __metalsim::Use::use)))

#define __ATOMIC_UPDATE(space, name, result)                                         \
  template <typename T, typename U, typename = enable_if_t<is_integral_v<T>>>        \
  __STAND_IN T atomic_##name##_explicit(volatile space atomic<T>* object, U operand, \
                                        memory_order) {                              \
    thread T& word = __ATOMIC_WORD(update);                                          \
    const T old = word, value = operand;                                             \
    word = result;                                                                   \
    return old;                                                                      \
  }

#define __ATOMICS(space)                                                                           \
  template <typename T>                                                                            \
  __STAND_IN T atomic_load_explicit(const volatile space atomic<T>* object, memory_order) {        \
    return __ATOMIC_WORD(load);                                                                    \
  }                                                                                                \
  template <typename T, typename U>                                                                \
  __STAND_IN void atomic_store_explicit(volatile space atomic<T>* object, U value, memory_order) { \
    __ATOMIC_WORD(store) = value;                                                                  \
  }                                                                                                \
  __ATOMIC_UPDATE(space, exchange, value)                                                          \
  __ATOMIC_UPDATE(space, fetch_add, old + value)                                                   \
  __ATOMIC_UPDATE(space, fetch_sub, old - value)                                                   \
  __ATOMIC_UPDATE(space, fetch_or, old | value)                                                    \
  __ATOMIC_UPDATE(space, fetch_and, (old & value))                                                 \
  __ATOMIC_UPDATE(space, fetch_max, old > value ? old : value)                                     \
  __ATOMIC_UPDATE(space, fetch_min, value > old ? old : value)
__ATOMICS(device)
__ATOMICS(threadgroup)

}  // namespace metal
