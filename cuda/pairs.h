// Decodes two adjacent weights into the register that the matrix units take, using NVIDIA's packed
// 16-bit arithmetic wherever that rounds only once.
#pragma once

#include "cuda/hopper.h"
#include "metal/matmul/matrix.h"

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
  MOE_FUNC static uint twice(X value) { return as_type<uint>(Pair(value, value)); }
  MOE_FUNC static uint low_twice(uint pair) { return twice(as_type<Pair>(pair).x); }
  MOE_FUNC static uint high_twice(uint pair) { return twice(as_type<Pair>(pair).y); }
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

  // A group's scale in the form that `decode` multiplies by. Only a bias needs the second word.
  MOE_FUNC static uint2 prepare(StoredScale<F> stored) {
    const Scale scale = stored.widen();
    if constexpr (kPackedIntegers) {
      return {Math::low_twice(stored.factor), Math::low_twice(stored.bias)};
    } else if constexpr (kPackedE2M1) {
      // Moving the bits leaves a value 2^(bias - 1) too small, and one factor cannot always hold
      // both that and the scale.
      const float lift = float_from_bits((126 + Math::kExponentBias) << 23);
      const bool tiny = is_same_v<X, half> && scale.factor < 1.0f / 16384.0f;
      return {
          Math::of(tiny ? lift / 16384.0f : lift, tiny ? scale.factor * 16384.0f : scale.factor)};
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
      const uint lifted = Math::times(e2m1_bits(words, eighth, quarter), Math::low_twice(scale.x));
      return Math::times(lifted, Math::high_twice(scale.x));
    } else if constexpr (F::kKind == Code::e4m3) {
      uint halves;
      const ushort two =
          __byte_perm(words[2 * eighth], words[2 * eighth + 1], 0x10 + quarter * 0x22);
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two));
      const float factor = float_from_bits(scale.x);
      return Math::of(unpacked<half>(&halves, 0) * factor, unpacked<half>(&halves, 1) * factor);
    } else {
      const Scale wide{float_from_bits(scale.x), float_from_bits(scale.y)};
      const uint high = codes >> 16;
      return Math::of(F::decode(&codes, 0, wide), F::decode(&high, 0, wide));
    }
  }

  // Each code's sign at the top of its half, and its other bits across the exponent's lower edge.
  MOE_FUNC static uint e2m1_bits(const uint* words, int eighth, uint quarter) {
    if constexpr (is_same_v<X, half>) {
      const uint codes = spread(words, eighth, quarter);
      return masked_or(codes << 9, 0x0E000E00u, (codes << 12) & 0x80008000u);
    }
    // The top byte repeats the second code's sign, which then survives the multiplication.
    const uint codes = hopper::permuted(words[eighth], 0x8440 | quarter * 0x1001);
    return (codes * 0x40040u | codes << 12) & 0x81C081C0u;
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
