// A decoder turns codes into unscaled values. Each lane of its input holds `kPerLane` consecutive
// codes, and value<J> gives code J of every lane. The loops know nothing else about a format.
// For codes of up to six bits, entry(code) gives the same for tables, ignoring any higher bits.
//
// A decoder may also offer amplified<J>, which is value<J> times a power of two, gain(J), if that
// takes fewer instructions. The matrix-vector loop then divides x by the gain. One whose values are
// small integers offers them as bytes<J> and shorts<J>, for the loops that take x as integers.
#pragma once

#include "csrc/cpu/kernel/vector.h"
#include "csrc/formats.h"

namespace moe::cpu {
namespace {

constexpr int codes_per_lane(int bits) { return bits <= 4 ? 8 : bits <= 8 ? 4 : 32 / bits; }

template <int Bits>
struct Packing {
  // What a decoder may override.
  static constexpr bool kHasBias = false;
  static constexpr bool kIsUnsigned = false;  // Whether `bytes` suit a multiplier of unsigned ones.
  static constexpr float kIntegerGain = 1;

  static constexpr int kBits = Bits;
  static constexpr bool kHasScale = Bits <= 8;
  static constexpr int kPerLane = codes_per_lane(Bits);
  // A chunk is the codes of one vector.
  static constexpr int kChunk = kPerLane * kLanes;
  static constexpr int kChunkBytes = kChunk * Bits / 8;

  static MOE_INLINE Words load_chunk(const uint8_t* codes) {
    return load_fields<kPerLane * Bits>(codes);
  }

  // Moves the later half of each lane's codes to its upper 16 bits.
  static MOE_INLINE Words split_evenly(Words codes) {
    return spread_parts<UnsignedShorts, kPerLane / 2 * Bits>(codes);
  }

  // The same again, so that each byte starts with a quarter of them.
  static MOE_INLINE Words split_into_bytes(Words codes) {
    return spread_parts<Bytes, kPerLane / 4 * Bits>(split_evenly(codes));
  }

  // Each odd part takes what followed the first `Kept` bits of the part before it.
  template <typename Parts, int Kept>
  static MOE_INLINE Words spread_parts(Words codes) {
    constexpr int kSize = sizeof(Parts{}[0]);
    if constexpr (Kept == 8 * kSize) return codes;
    return Words(shuffle<odd_from_second<kVectorBytes / kSize>>(
        Parts(codes), Parts(codes << (8 * kSize - Kept))));
  }

  template <int Count>
  static constexpr int odd_from_second(int i) {
    return i + i % 2 * Count;
  }
};

// Each file in csrc/cpu/formats/ defines this for its kind of code.
template <Codes Kind, int Bits>
struct Decoder;

template <int Half>
constexpr int zipped_byte(int i) {
  return i / 16 * 16 + Half * 8 + i % 16 / 2 + i % 2 * kVectorBytes;
}

// Byte J of each lane as a float, where low(bytes) and high(bytes) give the two bytes of every
// bfloat16. All but the last step is common to several J, and is computed once.
template <int J, typename Low, typename High>
MOE_INLINE Floats through_bfloat16(Words codes, Low low, High high) {
  // Zipping empties half a block into a whole one, so bytes 0 and 2 of each lane go first.
  constexpr Bytes kEvenFirst = vector_of<Bytes>([](int i) { return i % 8 * 2 + i % 16 / 8; });
  const Words sorted = Words(look_up(Bytes(codes), kEvenFirst));
  const Words pair = Words(shuffle<zipped_byte<J % 2>>(low(sorted), high(sorted)));
  return Floats(J < 2 ? pair << 16 : pair & 0xFFFF0000);
}

// Looks each byte, which is below 16, up in the table of entry(0) ... entry(15).
template <typename Entry>
MOE_INLINE Bytes look_up_byte(Entry entry, Bytes index) {
  return look_up(vector_of<Bytes>([&](int i) MOE_LAMBDA { return entry(i % 16); }), index);
}

template <int Which>
MOE_INLINE Bytes nibbles(Words codes) {
  return Bytes(codes >> 4 * Which & 0x0F0F0F0F);
}

// The codes that step J multiplies, for an integer Dot that takes `BK` to a lane.
template <typename D, int Depth, int J>
MOE_INLINE Words integers(Words codes) {
  if constexpr (Depth == 4) {
    return D::template bytes<J>(codes);
  } else {
    return D::template shorts<J>(codes);
  }
}

// Code J of every lane, with its scale and bias applied.
template <typename D, int J>
MOE_INLINE Floats weight(Words codes, Floats scale, Floats bias) {
  const Floats value = D::template value<J>(codes);
  const Floats scaled = D::kHasScale ? value * scale : value;
  return D::kHasBias ? scaled + bias : scaled;
}

}  // namespace
}  // namespace moe::cpu
