// The weight-format decoders. A format is a kind of code, its width, and a type of scale.
#pragma once

#include "metal/common.h"
#include "portable/matmul_params.h"

namespace moe {

// Code `i` of a little-endian pack in `words` stands for (raw(words, i) - offset(i)) * kFactor.
// `raw` only moves bits, and a dot product corrects for the other two once per pack.

// Codes are moved, up to eight bits' worth at a time, to the top of a float's mantissa, under the
// exponent that gives their lowest bit the weight 1.
template <int Bits>
struct IntegerCodes {
  static MOE_CONSTANT int kPerWindow = 8 / Bits;
  static MOE_CONSTANT float kFactor = 1.0f;

  MOE_FUNC static constexpr int place(int i) { return 23 - (kPerWindow - i % kPerWindow) * Bits; }
  MOE_FUNC static constexpr float offset(int i) { return float(1 << (23 - place(i))); }

  MOE_FUNC static float raw(const thread uint* words, int i) {
    const int first = (i - i % kPerWindow) * Bits;
    const int word = first / 32;
    const int shift = place(0) - first % 32;
    uint window = shift >= 0 ? words[word] << uint(shift & 31) : words[word] >> uint(-shift & 31);
    if ((i * Bits + Bits - 1) / 32 != word) window |= words[word + 1] << uint(shift & 31);
    const uint exponent = uint(150 - place(i)) << 23;
    return as_type<float>(masked_or(window, ((1u << Bits) - 1) << place(i), exponent));
  }
};

// Small floats are moved, two at a time, into a pair of halves. Apple GPUs keep half's subnormals.
struct E2M1Codes {
  static MOE_CONSTANT int kPerWindow = 1;
  static MOE_CONSTANT float kFactor = 16384.0f;

  MOE_FUNC static constexpr float offset(int) { return 0.0f; }

  // Every second code of a word becomes a half's top byte, all four at once.
  MOE_FUNC static float raw(const thread uint* words, int i) {
    const uint word = words[i / 8];
    const uint signs = (i % 2 == 0 ? word << 4 : word) & 0x80808080u;
    const uint bytes = masked_or(i % 2 == 0 ? word << 1 : word >> 3, 0x0E0E0E0Eu, signs);
    const uint pair = masked_or(i % 4 < 2 ? bytes << 8 : bytes, 0xFF00FF00u, 0);
    return unpacked<half>(&pair, i % 8 / 4);
  }
};

struct E4M3Codes {
  static MOE_CONSTANT int kPerWindow = 1;
  static MOE_CONSTANT float kFactor = 256.0f;

  MOE_FUNC static constexpr float offset(int) { return 0.0f; }

  MOE_FUNC static float raw(const thread uint* words, int i) {
    const uint two = i % 2 == 0 ? words[i / 4] << 8 : words[i / 4];
    uint pair = (two >> 1) & 0x3F803F80u;
    // NaN is all ones, the only code whose successor carries into half's top exponent bit.
    pair = masked_or(pair + 0x00800080u, 0x40004000u, pair);
    pair = masked_or(two, 0x80008000u, pair);
    return unpacked<half>(&pair, i % 4 / 2);
  }
};

template <Code Kind, int Bits>
struct DecoderOf {
  using Type = IntegerCodes<Bits>;
};

template <>
struct DecoderOf<Code::e2m1, 4> {
  using Type = E2M1Codes;
};

template <>
struct DecoderOf<Code::e4m3, 8> {
  using Type = E4M3Codes;
};

struct E8M0 {
  uchar bits;
};

struct E4M3 {
  uchar bits;
};

template <typename T>
MOE_FUNC uint load_bits(const device T* from) {
  if constexpr (sizeof(T) == 1) return *reinterpret_cast<const device uchar*>(from);
  if constexpr (sizeof(T) == 2) return *reinterpret_cast<const device ushort*>(from);
  return *reinterpret_cast<const device uint*>(from);
}

template <typename T>
MOE_FUNC float widened(uint bits) {
  if constexpr (is_same_v<T, E8M0>) {
    return from_e8m0(bits);
  } else if constexpr (is_same_v<T, E4M3>) {
    return from_e4m3(bits);
  } else {
    return unpacked<T>(&bits, 0);
  }
}

struct Scale {
  float factor;
  float bias;
};

template <Code Kind, int Bits, int Group, typename ScaleType>
struct Format {
  using Decoder = typename DecoderOf<Kind, Bits>::Type;
  using Stored = ScaleType;
  static MOE_CONSTANT Code kKind = Kind;
  static MOE_CONSTANT int kBits = Bits;
  static MOE_CONSTANT int kGroup = Group;
  static MOE_CONSTANT bool kHasBias = Kind == Code::integer;
  // Only block-scaled FP8 shares a scale between weight rows, or lays its scales out another way.
  static MOE_CONSTANT bool kBlockScaled = Kind == Code::e4m3 && is_same_v<ScaleType, float>;
  // The longest pack of codes, at most 32, that divides every weight row and group.
  static MOE_CONSTANT int kPack = Bits == 8 || Group == 16 ? 16 : 32;

  MOE_FUNC static float decode(const thread uint* words, int i, Scale scale) {
    const float raw = Decoder::raw(words, i);
    if (kHasBias) return fma(raw - Decoder::offset(i), scale.factor, scale.bias);
    return raw * Decoder::kFactor * scale.factor;
  }
};

}  // namespace moe
