// Unsigned integers of 1 to 8 bits, with a scale and a bias.
#pragma once

#include "csrc/cpu/kernel/decoder.h"

namespace moe::cpu {
namespace {

template <int Bits>
struct Decoder<"integer"_codes, Bits> : Packing<Bits> {
  static constexpr bool kHasBias = true;
  static constexpr bool kIsUnsigned = true;
  static constexpr uint32_t kMask = (1u << Bits) - 1;

  static MOE_INLINE float entry(int code) { return float(code & kMask); }

  template <int J>
  static MOE_INLINE Floats value(Words codes) {
#if MOE_AVX512
    if constexpr (Bits <= 4)
      return look_up_nibble([](int i) MOE_LAMBDA { return entry(i); }, codes >> J * Bits);
#endif
    return to_floats(codes >> J * Bits & kMask);
  }

  // Codes J, J + kPerLane / 4, ... as the bytes of each lane.
  template <int J>
  static MOE_INLINE Words bytes(Words codes) {
    return Packing<Bits>::split_into_bytes(codes) >> J * Bits & kMask * 0x01010101;
  }

  // Codes J and J + kPerLane / 2 as the halves of each lane.
  template <int J>
  static MOE_INLINE Words shorts(Words codes) {
    return Packing<Bits>::split_evenly(codes) >> J * Bits & kMask * 0x00010001;
  }

  // Masking a code where it lies saves most shifts.
  static constexpr int raise(int j) { return j % (Packing<Bits>::kPerLane / 2) * Bits; }
  static constexpr float gain(int j) { return float(1 << raise(j)); }

  template <int J>
  static MOE_INLINE Floats amplified(Words codes) {
    return to_floats(codes >> (J * Bits - raise(J)) & kMask << raise(J));
  }
};

}  // namespace
}  // namespace moe::cpu
