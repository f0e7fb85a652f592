#pragma once

#include "cuda/pairs.h"
#include "metal/formats/integer.h"

namespace moe {

template <typename X, typename F, int Bits>
struct PairDecoder<X, F, codes::integer<Bits>> : AnyPairDecoder<X, F> {
  using Any = AnyPairDecoder<X, F>;
  using Math = Packed<X>;
  // With scales of another type, 16-bit arithmetic would round twice.
  static constexpr bool kIsPacked = is_same_v<typename F::Stored, X>;
  // With four bits, both halves can take the same byte, and the second code stay where it lies.
  static constexpr int kSecondShift = Bits == 4 ? 4 : 0;
  static constexpr uint kMask = ((1u << Bits) - 1) * (1 + (0x10000u << kSecondShift));

  MOE_FUNC static uint in_place(const uint* words, int eighth, uint quarter) {
    return Bits == 4 ? __byte_perm(words[eighth], 0, quarter * 0x1111)
                     : Any::spread(words, eighth, quarter);
  }

  MOE_FUNC static uint2 prepare(StoredScale<F> stored) {
    if constexpr (!kIsPacked) return Any::prepare(stored);
    return {Math::low_twice(stored.factor), Math::low_twice(stored.bias)};
  }

  MOE_FUNC static Pair dequantize(const uint* words, int eighth, uint quarter, uint2 scale) {
    const uint exact = integers(words, eighth, quarter);
    const float factor = float_from_bits(scale.x), bias = float_from_bits(scale.y);
    return {fma(unpacked<X>(&exact, 0), factor, bias), fma(unpacked<X>(&exact, 1), factor, bias)};
  }

  MOE_FUNC static uint decode(const uint* words, int eighth, uint quarter, uint2 scale) {
    if constexpr (!kIsPacked) return Math::of(dequantize(words, eighth, quarter, scale));
    return Math::fused(integers(words, eighth, quarter), scale.x, scale.y);
  }

  // Read as a bfloat16, a byte is its value times 2^-133. A scale can take 2^127 of that.
  static constexpr float kLiftedGain = kIsPacked && is_same_v<X, bfloat> ? 64 : 0;

  // From 2^-63 up to 2, no scale overflows, and no weight comes near enough to zero to lose a bit.
  MOE_FUNC static bool can_lift(uint scale) { return (scale & 0x6000) == 0x2000; }

  MOE_FUNC static uint2 lift(const uint* scales, const uint* biases, int group) {
    constexpr uint kLifts = Math::power_of_two(127) - (kSecondShift << 23);
    return {Math::times(Math::twice(scales[group / 2], group % 2), kLifts),
            Math::twice(Math::times(biases[group / 2], Math::power_of_two(-6)), group % 2)};
  }

  MOE_FUNC static uint decode_lifted(const uint* words, int eighth, uint quarter, uint2 lifted) {
    return Math::fused(in_place(words, eighth, quarter) & kMask, lifted.x, lifted.y);
  }

  // The codes' exact values, by way of a float whose mantissa counts in ones.
  MOE_FUNC static uint integers(const uint* words, int eighth, uint quarter) {
    const uint codes = Any::spread(words, eighth, quarter);
    constexpr uint kOnes = Math::power_of_two(Math::kMantissaBits);
    if constexpr (kSecondShift != 0 && is_same_v<X, half>) {
      constexpr uint kShrunk = kSecondShift << 26;
      return Math::fused(masked_or(in_place(words, eighth, quarter), kMask, kOnes),
                         Math::power_of_two(0) - kShrunk, (kOnes - kShrunk) | 0x80008000u);
    } else if constexpr (Bits <= Math::kMantissaBits) {
      return Math::minus(masked_or(codes, ((1u << Bits) - 1) * 0x10001u, kOnes), kOnes);
    } else {
      // bfloat16 holds seven bits. The eighth lands in the exponent, and picks 128 or 256.
      const uint top = Math::minus(Math::power_of_two(8), masked_or(codes, 0x00800080u, kOnes));
      return Math::minus(masked_or(codes, 0x007F007Fu, kOnes), top);
    }
  }
};

}  // namespace moe
