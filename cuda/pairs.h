// Decodes two adjacent weights into the register that the matrix units take, using NVIDIA's packed
// 16-bit arithmetic wherever that rounds only once.
#pragma once

#include "cuda/hopper.h"
#include "metal/matmul/matrix.h"

namespace moe {

template <typename X>
struct Packed {
  using Two = cuda::std::conditional_t<is_same_v<X, half>, __half2, __nv_bfloat162>;
  static constexpr int kMantissaBits = is_same_v<X, half> ? 10 : 7;
  static constexpr uint kExponentBias = is_same_v<X, half> ? 15 : 127;

  MOE_FUNC static constexpr uint power_of_two(int exponent) {
    return ((kExponentBias + exponent) << kMantissaBits) * 0x10001u;
  }
  MOE_FUNC static uint of(float low, float high) {
    if constexpr (is_same_v<X, half>) return as_type<uint>(__floats2half2_rn(low, high));
    return as_type<uint>(__floats2bfloat162_rn(low, high));
  }
  MOE_FUNC static uint of(Pair pair) { return of(pair.low, pair.high); }
  MOE_FUNC static uint twice(X value) { return as_type<uint>(Two(value, value)); }
  MOE_FUNC static uint low_twice(uint pair) { return twice(as_type<Two>(pair).x); }
  MOE_FUNC static uint high_twice(uint pair) { return twice(as_type<Two>(pair).y); }
  MOE_FUNC static uint twice(uint pair, int half) {
    return half == 0 ? low_twice(pair) : high_twice(pair);
  }
  MOE_FUNC static uint fused(uint a, uint b, uint c) {
    return as_type<uint>(__hfma2(as_type<Two>(a), as_type<Two>(b), as_type<Two>(c)));
  }
  MOE_FUNC static uint times(uint a, uint b) {
    return as_type<uint>(__hmul2(as_type<Two>(a), as_type<Two>(b)));
  }
  MOE_FUNC static uint minus(uint a, uint b) {
    return as_type<uint>(__hsub2(as_type<Two>(a), as_type<Two>(b)));
  }
};

// Serves any format, by way of float32. A lane takes weights 8 * eighth + 2 * quarter and the next,
// out of 32.
template <typename X, typename F>
struct AnyPairDecoder {
  using Math = Packed<X>;
  // A decoder saves work if it can leave codes as tiny numbers, and lift their scales to match. It
  // then has `lift`, `can_lift` and `decode_lifted`, whose weights are this many times too
  // small.
  static constexpr float kLiftedGain = 0;

  MOE_FUNC static void load(const uchar* codes, uint, uint (&words)[F::kBits]) {
    load_words<4 * F::kBits>(codes, words);
  }

  // A group's scale in the form that `decode` multiplies by. Only a bias needs the second word.
  MOE_FUNC static uint2 prepare(StoredScale<F> stored) {
    const Scale scale = stored.widen();
    return {bits_of(scale.factor), bits_of(scale.bias)};
  }

  // In float32, with this decoder's own `prepare`.
  MOE_FUNC static Pair dequantize(const uint* words, int eighth, uint quarter, uint2 scale) {
    Pair own{};
    MOE_UNROLL
    for (int i = 0; i < 4; i++) {
      const Pair pair = F::template dequantize<1>(
          words, 8 * eighth + 2 * i, {float_from_bits(scale.x), float_from_bits(scale.y)});
      if (i == quarter) own = pair;
    }
    return own;
  }

  MOE_FUNC static uint decode(const uint* words, int eighth, uint quarter, uint2 scale) {
    return Math::of(dequantize(words, eighth, quarter, scale));
  }

  // The lane's two codes at bits 0 and 16, among other bits.
  MOE_FUNC static uint spread(const uint* words, int eighth, uint quarter) {
    constexpr int kBits = F::kBits;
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
};

// A file in cuda/formats/ may specialise this for its kind of code.
template <typename X, typename F, typename Codes = typename F::Codes>
struct PairDecoder : AnyPairDecoder<X, F> {};

}  // namespace moe
