// The four-bit floats of mxfp4 and nvfp4.
#pragma once

#include "csrc/cpu/kernel/decoder.h"

namespace moe::cpu {
namespace {

template <>
struct Decoder<"e2m1"_codes, 4> : Packing<4> {
  static MOE_INLINE float entry(int code) { return from_e2m1(code & 15); }

  // `bytes` and `shorts` are signed, and this many times the values.
  static constexpr float kIntegerGain = 2;

  template <int J>
  static MOE_INLINE Words bytes(Words codes) {
    return Words(look_up_byte([](int i) MOE_LAMBDA { return int(entry(i) * kIntegerGain); },
                              nibbles<J>(codes)));
  }

  template <int J>
  static MOE_INLINE Words shorts(Words codes) {
    return Words(Shorts(UnsignedShorts(bytes<J % 2>(codes)) << (J < 2 ? 8 : 0)) >> 8);
  }

#if MOE_AVX512
  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    return look_up_nibble([](int i) MOE_LAMBDA { return entry(i); }, codes >> 4 * J);
  }
#else
  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    const auto byte = [](int shift) MOE_LAMBDA {
      return [=](Words sorted) MOE_LAMBDA {
        return look_up_byte([=](int i) MOE_LAMBDA { return bits_of(entry(i)) >> shift; },
                            nibbles<J % 2>(sorted));
      };
    };
    return through_bfloat16<J / 2>(codes, byte(16), byte(24));
  }
#endif
};

}  // namespace
}  // namespace moe::cpu
