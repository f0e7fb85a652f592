// The functions that the activations need, to within a few units in the last place.
#pragma once

#include "csrc/cpu/kernel/vector.h"
#include "portable/activations.h"

namespace moe::cpu {
namespace {

class VectorMath {
 public:
  static MOE_INLINE Floats divide(Floats a, Floats b) { return a / b; }

  // Gives infinity from 88.4 on, and never less than exp(-86): that is as good as zero to an
  // activation.
  static MOE_INLINE Floats exp(Floats x) {
    const Split e = split_exp(at_least(at_most(x, 89.0f), -86.0f));
    return e.power * (e.rest + 1.0f);
  }

  // Through exp(2x) - 1, which does not cancel near zero.
  static MOE_INLINE Floats tanh(Floats x) {
    const Split e = split_exp(2.0f * clipped(x, 10.0f));
    const Floats grown = e.power * e.rest + (e.power - 1.0f);
    return grown / (grown + 2.0f);
  }

 private:
  // exp(x) = power * (1 + rest), where power is a power of two.
  struct Split {
    Floats power, rest;
  };

  static MOE_INLINE Split split_exp(Floats x) {
    // Adding this rounds to an integer, and leaves it, biased as an exponent, in the low bits.
    constexpr float kRounder = 0x1.8p23f + 127.0f;
    constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
    const Floats biased = x * kLog2E + kRounder, n = biased - kRounder;
    const Floats r = x - n * kLn2High - n * kLn2Low;
    constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f};
    Floats series = splat(1.0f / 5040);
    MOE_UNROLL
    for (int i = 0; i < 5; ++i) series = series * r + kTaylor[i];
    return {Floats(Words(biased) << 23), series * r * r + r};
  }
};

}  // namespace
}  // namespace moe::cpu
