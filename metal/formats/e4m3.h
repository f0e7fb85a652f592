// The eight-bit floats of mxfp8 and block-scaled FP8.
#pragma once

#include "metal/matmul/format.h"

namespace moe {
namespace codes {

// A code's bits, moved to a half's sign and the bottom of its exponent, are its value over 2^8.
template <int Bits>
struct e4m3 {
  static MOE_CONSTANT int kBits = Bits;
  static MOE_CONSTANT bool kHasBias = false;
  static MOE_CONSTANT int kDistance = 2;
  static MOE_CONSTANT float kGain = 256.0f;

  MOE_FUNC static constexpr float gain(int) { return kGain; }

  // The halves' top bytes are made for all four codes of a word at once.
  MOE_FUNC static Pair pair(const thread uint* words, int i) {
    const uint word = words[i / 4];
    const uint signs = word & 0x80808080u;
    const uint magnitudes = word ^ signs;
    // NaN is all ones, the only code whose successor carries into half's top exponent bit.
    const uint wide = masked_or(magnitudes + 0x01010101u, 0x80808080u, magnitudes);
    if (i % 2 != 0) return halves(masked_or(wide >> 1, 0x7F807F80u, signs & 0x80008000u));
    return halves(masked_or(wide << 7, 0x7F807F80u, (signs << 8) & 0x80008000u));
  }
};

}  // namespace codes
}  // namespace moe
