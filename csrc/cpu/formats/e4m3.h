// The eight-bit floats of mxfp8 and block-scaled FP8.
#pragma once

#include "csrc/cpu/kernel/decoder.h"

namespace moe::cpu {
namespace {

template <>
struct Decoder<"e4m3"_codes, 8> : Packing<8> {
#if MOE_AVX2
  // AVX2 is slow to gather float16 from its two halves. So each byte of a bfloat16 comes from one
  // nibble, as for a normal code, and is then put right for NaN, zero and the subnormals.
  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    const auto low = [](Words sorted) MOE_LAMBDA {
      return Bytes(sorted << 4 & 0xF0F0F0F0) + correction<0>(sorted);
    };
    const auto high = [](Words sorted) MOE_LAMBDA {
      const auto entry = [](int i) MOE_LAMBDA { return as_if_normal(i << 4) >> 8; };
      return look_up_byte(entry, nibbles<1>(sorted)) + correction<8>(sorted);
    };
    return through_bfloat16<J>(codes, low, high);
  }

  static constexpr uint32_t as_if_normal(int code) {
    return (code & 0x80) << 8 | (((code & 0x7F) << 4) + ((127 - 7) << 7));
  }

  template <int Shift>
  static MOE_INLINE Bytes correction(Words codes) {
    // Adding one takes NaN round to just before the other irregular codes.
    const Bytes next = (Bytes(codes) + 1) & 0x7F;
    const auto entry = [](int i) MOE_LAMBDA {
      const int code = (i - 1) & 0x7F;
      return (bits_of(from_e4m3(code)) >> 16 >> Shift) - (as_if_normal(code) >> Shift);
    };
    return look_up_byte(entry, Bytes(_mm256_min_epu8(__m256i(next), _mm256_set1_epi8(15))));
  }
#else
  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    return amplified<J>(codes) / kE4m3Gain;
  }

  static constexpr float gain(int) { return kE4m3Gain; }

  template <int J>
  static MOE_INLINE Floats amplified(Words codes) {
    const UnsignedShorts both = UnsignedShorts(codes);
    const UnsignedShorts pair = e4m3_as_float16(J % 2 ? both & 0xFF00 : both << 8);
    return from_float16(halves_of<J / 2>(Words(pair)));
  }
#endif
};

}  // namespace
}  // namespace moe::cpu
