// Calls a kernel with its buffers and positions, and places its threadgroup variables.
#pragma once

#include <metalsim/core.h>
#include <metalsim/types.h>

// Never defined: instrumentation replaces each call with the variable's address.
extern "C" threadgroup void* metalsim_threadgroup_variable(int index, ulong size, ulong alignment);

namespace __metalsim {

enum : int { buffer_slots = 31 };

template <typename T, int Slot>
struct Argument {
  using Element = typename Shape<T>::Element;
  static_assert(Slot >= buffer_slots, "a buffer must be a device or constant pointer or reference");
  static_assert(__is_same(Element, uint) || __is_same(Element, ushort),
                "a position must be made of uint or ushort");

  __STAND_IN static T get() {
    if constexpr (Shape<T>::size == 1) {
      return T(metalsim_argument(Slot, 0));
    } else {
      T position;
      for (int i = 0; i < Shape<T>::size; ++i) position[i] = Element(metalsim_argument(Slot, i));
      return position;
    }
  }
};

#define __BUFFER_ARGUMENTS(space)                                                      \
  template <typename T, int Slot>                                                      \
  struct Argument<space T*, Slot> {                                                    \
    __STAND_IN static space T* get() { return (space T*)metalsim_argument(Slot, 0); }  \
  };                                                                                   \
  template <typename T, int Slot>                                                      \
  struct Argument<space T&, Slot> {                                                    \
    __STAND_IN static space T& get() { return *(space T*)metalsim_argument(Slot, 0); } \
  };
__BUFFER_ARGUMENTS(device)
__BUFFER_ARGUMENTS(constant)

template <int... Slots, typename... Parameters>
__STAND_IN void enter(void (*function)(Parameters...)) {
  function(Argument<Parameters, Slots>::get()...);
}

}  // namespace __metalsim
