#pragma once

#include "cuda/pairs.h"
#include "metal/formats/e4m3.h"

namespace moe {

template <typename X, typename F>
struct PairDecoder<X, F, codes::e4m3<8>> : AnyPairDecoder<X, F> {
  MOE_FUNC static Pair dequantize(const uint* words, int eighth, uint quarter, uint2 scale) {
    uint bits;
    const ushort two = __byte_perm(words[2 * eighth], words[2 * eighth + 1], 0x10 + quarter * 0x22);
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(two));
    const float factor = float_from_bits(scale.x);
    return {halves(bits).low * factor, halves(bits).high * factor};
  }

  MOE_FUNC static uint decode(const uint* words, int eighth, uint quarter, uint2 scale) {
    return Packed<X>::of(dequantize(words, eighth, quarter, scale));
  }
};

}  // namespace moe
