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

  MOE_FUNC static uint2 prepare(StoredScale<F> stored) {
    if constexpr (!kIsPacked) return Any::prepare(stored);
    return {Math::low_twice(stored.factor), Math::low_twice(stored.bias)};
  }

  MOE_FUNC static uint decode(const uint* words, int eighth, uint quarter, uint2 scale) {
    const uint exact = integers(Any::spread(words, eighth, quarter));
    if constexpr (kIsPacked) return Math::fused(exact, scale.x, scale.y);
    const float factor = float_from_bits(scale.x), bias = float_from_bits(scale.y);
    return Math::of(fma(unpacked<X>(&exact, 0), factor, bias),
                    fma(unpacked<X>(&exact, 1), factor, bias));
  }

  // The codes' exact values, by way of a float whose mantissa counts in ones.
  MOE_FUNC static uint integers(uint codes) {
    constexpr uint kOnes = Math::power_of_two(Math::kMantissaBits);
    if constexpr (Bits <= Math::kMantissaBits) {
      return Math::minus(masked_or(codes, ((1u << Bits) - 1) * 0x10001u, kOnes), kOnes);
    } else {
      // bfloat16 holds seven bits. The eighth lands in the exponent, and picks 128 or 256.
      const uint top = Math::minus(Math::power_of_two(8), masked_or(codes, 0x00800080u, kOnes));
      return Math::minus(masked_or(codes, 0x007F007Fu, kOnes), top);
    }
  }
};

}  // namespace moe
