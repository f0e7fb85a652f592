#pragma once

#include "cuda/pairs.h"
#include "metal/formats/e2m1.h"

namespace moe {

// Moving the bits leaves a value 2^(bias - 1) too small, so decoding ends in two multiplications.
template <typename X, typename F>
struct PairDecoder<X, F, codes::e2m1<4>> : AnyPairDecoder<X, F> {
  using Math = Packed<X>;
  static constexpr float kLiftedGain = is_same_v<X, bfloat> && is_same_v<typename F::Stored, E8M0>;

  // One factor cannot always hold both the lift and the scale.
  MOE_FUNC static uint2 prepare(StoredScale<F> stored) {
    const float scale = stored.widen().factor;
    const float lift = float_from_bits((126 + Math::kExponentBias) << 23);
    const bool tiny = is_same_v<X, half> && scale < 1.0f / 16384.0f;
    return {Math::of(tiny ? lift / 16384.0f : lift, tiny ? scale * 16384.0f : scale)};
  }

  MOE_FUNC static uint decode(const uint* words, int eighth, uint quarter, uint2 scale) {
    return Math::times(decode_lifted(words, eighth, quarter, {Math::low_twice(scale.x)}),
                       Math::high_twice(scale.x));
  }

  // A power of two under 2, times 2^126, can be the whole scale.
  MOE_FUNC static bool can_lift(uint scale) { return scale < 128; }

  MOE_FUNC static uint2 lift(const uint* scales, const uint*, int group) {
    const uint exponents = __byte_perm(scales[group / 4], 0, group % 4 < 2 ? 0x4140 : 0x4342);
    return {Math::twice(exponents * 128 + 126 * 128 * 0x10001u, group % 2)};
  }

  MOE_FUNC static uint decode_lifted(const uint* words, int eighth, uint quarter, uint2 lifted) {
    return Math::times(moved(words, eighth, quarter), lifted.x);
  }

  // Each code's sign at the top of its half, and its other bits across the exponent's lower edge.
  MOE_FUNC static uint moved(const uint* words, int eighth, uint quarter) {
    if constexpr (is_same_v<X, half>) {
      const uint codes = AnyPairDecoder<X, F>::spread(words, eighth, quarter);
      return masked_or(codes << 9, 0x0E000E00u, (codes << 12) & 0x80008000u);
    }
    // The top byte repeats the second code's sign, which then survives the multiplication.
    const uint codes = hopper::permuted(words[eighth], 0x8440 | quarter * 0x1001);
    return (codes * 0x40040u | codes << 12) & 0x81C081C0u;
  }
};

}  // namespace moe
