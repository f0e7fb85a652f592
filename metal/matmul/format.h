// A weight format: a kind of code from metal/formats/, and how its scales are stored. Loops ask it
// for weights two at a time, since a register holds two halves.
//
// A kind of code has:
//   kBits, kHasBias
//   kDistance       how far apart a pair's codes are: 1, 2 or 4
//   pair(words, i)  codes i and i + kDistance of a pack, made with as few instructions as can be
//   gain(i)         the power of two that then gives code i its value. kGain is the largest.
#pragma once

#include "metal/common.h"
#include "portable/matmul_params.h"

namespace moe {

struct Pair {
  float low;
  float high;
};

MOE_FUNC Pair halves(uint bits) { return Pair{unpacked<half>(&bits, 0), unpacked<half>(&bits, 1)}; }

// The first code of a pack's `index`-th pair.
template <int Distance>
MOE_FUNC constexpr int pair_start(int index) {
  return index / Distance * 2 * Distance + index % Distance;
}

struct E8M0 {
  uchar bits;
};

struct E4M3 {
  uchar bits;
};

struct NoScale {
  uchar unread;
};

struct Scale {
  float factor;
  float bias;
};

template <typename CodesType, int Group, typename ScaleType, bool BlockScaled>
struct Format {
  using Codes = CodesType;
  using Stored = ScaleType;
  static MOE_CONSTANT int kBits = Codes::kBits;
  static MOE_CONSTANT int kGroup = Group;
  static MOE_CONSTANT bool kHasScale = !is_same_v<ScaleType, NoScale>;
  static MOE_CONSTANT bool kHasBias = Codes::kHasBias;
  // Whether rows can share a scale, or scales lie another way than their codes.
  static MOE_CONSTANT bool kBlockScaled = BlockScaled;
  // What the length of every row is a multiple of.
  static MOE_CONSTANT int kLeastLength = BlockScaled || !kHasScale ? 16 : Group;
  // The longest pack: codes that one lane loads at once, and that divide every row and group.
  static MOE_CONSTANT int kPack = kBits > 8 ? 8 : kBits > 5 || kLeastLength == 16 ? 16 : 32;

  // Weights i and i + Distance of a pack, exact in float32 but for the rounding of a bias.
  template <int Distance = Codes::kDistance>
  MOE_FUNC static Pair dequantize(const thread uint* words, int i, Scale scale) {
    const Pair raw = Distance == Codes::kDistance ? Codes::pair(words, i)
                                                  : Pair{one(words, i), one(words, i + Distance)};
    return Pair{scaled(raw.low, i, scale), scaled(raw.high, i + Distance, scale)};
  }

  MOE_FUNC static float one(const thread uint* words, int i) {
    const Pair both = Codes::pair(words, i & ~Codes::kDistance);
    return (i & Codes::kDistance) == 0 ? both.low : both.high;
  }

  MOE_FUNC static float scaled(float raw, int i, Scale scale) {
    // A power of two can be so large that the gain has to go to the code instead.
    if (is_same_v<Stored, E8M0>) return raw * Codes::gain(i) * scale.factor;
    const float factor = kHasScale ? scale.factor * Codes::gain(i) : Codes::gain(i);
    return kHasBias ? fma(raw, factor, scale.bias) : raw * factor;
  }
};

template <typename T>
MOE_FUNC uint load_bits(const device T* from) {
  if constexpr (sizeof(T) == 1) return *reinterpret_cast<const device uchar*>(from);
  if constexpr (sizeof(T) == 2) return *reinterpret_cast<const device ushort*>(from);
  return *reinterpret_cast<const device uint*>(from);
}

template <typename T>
MOE_FUNC float widened(uint bits) {
  if constexpr (is_same_v<T, NoScale>) {
    return 1.0f;
  } else if constexpr (is_same_v<T, E8M0>) {
    return from_e8m0(bits);
  } else if constexpr (is_same_v<T, E4M3>) {
    return from_e4m3(bits);
  } else {
    return unpacked<T>(&bits, 0);
  }
}

// A scale as it was loaded, so that nothing waits for the load until the scale is needed. Each part
// has a word to itself, since packing two into a register would wait as well.
template <typename F>
struct StoredScale {
  uint factor;
  uint bias;

  MOE_FUNC Scale widen() const thread {
    using Stored = typename F::Stored;
    return Scale{widened<Stored>(factor), F::kHasBias ? widened<Stored>(bias) : 0.0f};
  }
};

}  // namespace moe
