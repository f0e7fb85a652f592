// Decodes two adjacent weights into the register that the matrix units take, using NVIDIA's packed
// 16-bit arithmetic wherever that rounds only once.
#pragma once

#include "metal/product/matrix.h"

namespace moe {

template <typename X>
struct Packed {
  using Pair = cuda::std::conditional_t<is_same_v<X, half>, __half2, __nv_bfloat162>;
  static constexpr int kMantissaBits = is_same_v<X, half> ? 10 : 7;
  static constexpr uint kExponentBias = is_same_v<X, half> ? 15 : 127;

  MOE_FUNC static constexpr uint power_of_two(int exponent) {
    return ((kExponentBias + exponent) << kMantissaBits) * 0x10001u;
  }
  MOE_FUNC static uint of(float low, float high) {
    if constexpr (is_same_v<X, half>) return as_type<uint>(__floats2half2_rn(low, high));
    return as_type<uint>(__floats2bfloat162_rn(low, high));
  }
  MOE_FUNC static uint fused(uint a, uint b, uint c) {
    return as_type<uint>(__hfma2(as_type<Pair>(a), as_type<Pair>(b), as_type<Pair>(c)));
  }
  MOE_FUNC static uint times(uint a, uint b) {
    return as_type<uint>(__hmul2(as_type<Pair>(a), as_type<Pair>(b)));
  }
  MOE_FUNC static uint minus(uint a, uint b) {
    return as_type<uint>(__hsub2(as_type<Pair>(a), as_type<Pair>(b)));
  }
};

template <typename X, typename F>
struct PairDecoder {
  using Math = Packed<X>;
  static constexpr int kBits = F::kBits;
  static constexpr bool kPackedIntegers = F::kHasBias && is_same_v<typename F::Stored, X>;
  static constexpr bool kPackedE2M1 = F::kKind == Code::e2m1;

  // A group's scale in the form that `decode` multiplies by.
  MOE_FUNC static uint2 prepare(StoredScale<F> stored) {
    const Scale scale = stored.widen();
    if constexpr (kPackedIntegers) {
      return {as_type<ushort>(stored.factor) * 0x10001u, as_type<ushort>(stored.bias) * 0x10001u};
    } else if constexpr (kPackedE2M1) {
      // Moving the bits leaves a value 2^(bias - 1) too small, and one factor cannot always hold
      // both that and the scale.
      const float lift = float_from_bits((126 + Math::kExponentBias) << 23);
      const bool tiny = scale.factor < 1.0f / 16384.0f;
      const float first = tiny ? lift / 16384.0f : lift;
      const float second = tiny ? scale.factor * 16384.0f : scale.factor;
      return {Math::of(first, first), Math::of(second, second)};
    } else {
      return {bits_of(scale.factor), bits_of(scale.bias)};
    }
  }

  // Codes 8 * eighth + 2 * quarter and the next, at bits 0 and 16, among other bits.
  MOE_FUNC static uint spread(const uint* words, int eighth, uint quarter) {
    if constexpr (kBits == 4) return __byte_perm(words[eighth], 0, 0x4440 | quarter) * 0x1001u;
    if constexpr (kBits == 8) {
      return __byte_perm(words[2 * eighth], words[2 * eighth + 1], 0x0100 + quarter * 0x0202);
    }
    const int first = 8 * eighth * kBits;
    unsigned long window = words[first / 32];
    if (first % 32 + 8 * kBits > 32) window |= (unsigned long)words[first / 32 + 1] << 32;
    const uint two = window >> (first % 32 + 2 * kBits * quarter);
    return __byte_perm(two, two << (16 - kBits), 0x7610);
  }

  MOE_FUNC static uint decode(const uint* words, int eighth, uint quarter, uint2 scale) {
    const uint codes = spread(words, eighth, quarter);
    if constexpr (kPackedIntegers) {
      return Math::fused(integers(codes), scale.x, scale.y);
    } else if constexpr (kPackedE2M1) {
      constexpr int kShift = Math::kMantissaBits - 1;
      const uint bits = masked_or(codes << kShift, 0x70007u << kShift, (codes << 12) & 0x80008000u);
      return Math::times(Math::times(bits, scale.x), scale.y);
    } else if constexpr (F::kKind == Code::e4m3) {
      uint halves;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(ushort(__byte_perm(codes, 0, 0x20))));
      const float factor = float_from_bits(scale.x);
      return Math::of(unpacked<half>(&halves, 0) * factor, unpacked<half>(&halves, 1) * factor);
    } else {
      const Scale wide{float_from_bits(scale.x), float_from_bits(scale.y)};
      const uint high = codes >> 16;
      return Math::of(F::decode(&codes, 0, wide), F::decode(&high, 0, wide));
    }
  }

  // The codes' exact values, by way of a float whose mantissa counts in ones.
  MOE_FUNC static uint integers(uint codes) {
    constexpr uint kOnes = Math::power_of_two(Math::kMantissaBits);
    if constexpr (kBits <= Math::kMantissaBits) {
      return Math::minus(masked_or(codes, ((1u << kBits) - 1) * 0x10001u, kOnes), kOnes);
    } else {
      // bfloat16 holds seven bits. The eighth lands in the exponent, and picks 128 or 256.
      const uint top = Math::minus(Math::power_of_two(8), masked_or(codes, 0x00800080u, kOnes));
      return Math::minus(masked_or(codes, 0x007F007Fu, kOnes), top);
    }
  }
};

}  // namespace moe
