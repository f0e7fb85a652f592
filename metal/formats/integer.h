// Unsigned integers of 1 to 8 bits, with a scale and a bias.
#pragma once

#include "metal/matmul/format.h"

namespace moe {
namespace codes {

// A half whose top five bits are zero counts in steps of 2^-24, and Apple GPUs keep such
// subnormals. So one mask makes two codes into numbers, wherever they lie in those eleven bits, and
// one shift serves several masks.
template <int Bits>
struct integer {
  static MOE_CONSTANT int kBits = Bits;
  static MOE_CONSTANT bool kHasBias = true;
  static MOE_CONSTANT int kDistance = Bits <= 4 ? 4 : 2;
  static MOE_CONSTANT float kGain = 16777216.0f;

  // The narrowest codes are too close together, so a copy of their octet supplies the high half.
  static MOE_CONSTANT bool kSpreads = Bits <= 2;
  // How much lower a pair's second code lies in its half than the first does in its own.
  static MOE_CONSTANT int kLag = kSpreads ? 0 : 16 - kDistance * Bits;
  static MOE_CONSTANT int kPerShift = kSpreads ? 4 : (11 - kLag) / Bits;

  MOE_FUNC static constexpr int place(int i) {
    return i % kDistance % kPerShift * Bits + ((i & kDistance) == 0 ? kLag : 0);
  }
  MOE_FUNC static constexpr float gain(int i) { return kGain / float(1 << place(i)); }

  MOE_FUNC static Pair pair(const thread uint* words, int i) {
    const int leader = i - i % kDistance % kPerShift;
    const int word = leader * Bits / 32;
    const int shift = leader * Bits % 32 - kLag;
    uint window = shift >= 0 ? words[word] >> uint(shift & 31) : words[word] << uint(-shift & 31);
    const int last = leader + kPerShift - 1 + kDistance;
    if ((last * Bits + Bits - 1) / 32 != word) window |= words[word + 1] << uint(-shift & 31);
    if (kSpreads) {
      window &= (1u << (8 * Bits % 32)) - 1;
      window |= window << uint((16 - 4 * Bits) & 31);
    }
    constexpr uint kOnes = (1u << Bits) - 1;
    return halves(window & (kOnes << place(i) | kOnes << (16 + place(i + kDistance))));
  }
};

}  // namespace codes
}  // namespace moe
