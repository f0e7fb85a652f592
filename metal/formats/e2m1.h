// The four-bit floats of mxfp4 and nvfp4.
#pragma once

#include "metal/matmul/format.h"

namespace moe {
namespace codes {

// A code's bits, moved to a half's sign and the bottom of its exponent, are its value over 2^14.
template <int Bits>
struct e2m1 {
  static MOE_CONSTANT int kBits = Bits;
  static MOE_CONSTANT bool kHasBias = false;
  static MOE_CONSTANT int kDistance = 4;
  static MOE_CONSTANT float kGain = 16384.0f;

  MOE_FUNC static constexpr float gain(int) { return kGain; }

  // Every second code of a word becomes a half's top byte, all four at once.
  MOE_FUNC static Pair pair(const thread uint* words, int i) {
    const uint word = words[i / 8];
    const uint signs = (i % 2 == 0 ? word << 4 : word) & 0x80808080u;
    const uint bytes = masked_or(i % 2 == 0 ? word << 1 : word >> 3, 0x0E0E0E0Eu, signs);
    return halves(masked_or(i % 4 < 2 ? bytes << 8 : bytes, 0xFF00FF00u, 0));
  }
};

}  // namespace codes
}  // namespace moe
