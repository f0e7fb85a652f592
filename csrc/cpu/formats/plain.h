// Weights that are not quantized.
#pragma once

#include "csrc/cpu/kernel/decoder.h"

namespace moe::cpu {
namespace {

template <>
struct Decoder<"half"_codes, 16> : Packing<16> {
  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    return from_float16(halves_of<J>(codes));
  }
};

template <>
struct Decoder<"bfloat"_codes, 16> : Packing<16> {
  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    return Floats(J == 0 ? codes << 16 : codes & 0xFFFF0000);
  }
};

template <>
struct Decoder<"float"_codes, 32> : Packing<32> {
  template <int>
  static MOE_INLINE Floats value(Words codes) {
    return Floats(codes);
  }
};

}  // namespace
}  // namespace moe::cpu
