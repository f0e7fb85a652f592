// The weight-format decoders. A format is a kind of code, its width, and a type of scale.
#pragma once

#include "metal/common.h"
#include "metal/portable/product_params.h"

namespace moe {

// Code `i` of a little-endian run in `words` stands for (raw(words, i) - offset(i)) * kFactor.
// `raw` only moves bits, and a dot product corrects for the other two once per run.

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

// Two codes, 16 bits apart, are moved into a pair of halves. Apple GPUs keep half's subnormals.
template <int Bits, int MantissaBits>
struct SmallFloatCodes {
  static MOE_CONSTANT int kPerWindow = 1;
  static MOE_CONSTANT float kFactor = float(1 << (16 - (1 << (Bits - MantissaBits - 2))));

  MOE_FUNC static constexpr float offset(int) { return 0.0f; }

  MOE_FUNC static float raw(const thread uint* words, int i) {
    const int bit = i * Bits % 32;
    const uint two = words[i * Bits / 32] >> uint(bit % 16);
    const uint mask = (((1u << (Bits - 1)) - 1) * 0x10001u) << (10 - MantissaBits);
    uint pair = (two << (10 - MantissaBits)) & mask;
    // e4m3's NaN is all ones, the only code whose successor carries into half's top exponent bit.
    if (Bits == 8) pair |= (pair + 0x00800080u) & 0x40004000u;
    pair |= (two << (16 - Bits)) & 0x80008000u;
    return unpacked<half>(&pair, bit / 16);
  }
};

template <Code Kind, int Bits>
struct DecoderOf {
  using Type = IntegerCodes<Bits>;
};

template <>
struct DecoderOf<Code::e2m1, 4> {
  using Type = SmallFloatCodes<4, 1>;
};

template <>
struct DecoderOf<Code::e4m3, 8> {
  using Type = SmallFloatCodes<8, 3>;
};

struct E8M0 {
  uchar bits;
};

struct E4M3 {
  uchar bits;
};

MOE_FUNC float widened(float value) { return value; }
MOE_FUNC float widened(half value) { return float(value); }
MOE_FUNC float widened(bfloat value) { return float(value); }
MOE_FUNC float widened(E8M0 value) { return from_e8m0(value.bits); }
MOE_FUNC float widened(E4M3 value) { return from_e4m3(value.bits); }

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
  // Only block-scaled FP8 shares a scale between lines, or lays its scales out another way.
  static MOE_CONSTANT bool kBlockScaled = Kind == Code::e4m3 && is_same_v<ScaleType, float>;
  // The longest run of codes, at most 32, that divides every line and group.
  static MOE_CONSTANT int kRun = Bits == 8 || Group == 16 ? 16 : 32;

  MOE_FUNC static float decode(const thread uint* words, int i, Scale scale) {
    const float raw = Decoder::raw(words, i);
    if (kHasBias) return fma(raw - Decoder::offset(i), scale.factor, scale.bias);
    return raw * Decoder::kFactor * scale.factor;
  }
};

}  // namespace moe
