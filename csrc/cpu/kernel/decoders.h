// A decoder turns codes into unscaled values. Each lane of its input holds `kPerLane` consecutive
// codes, and value<J> gives code J of every lane. The loops know nothing else about a format.
// For codes of up to six bits, entry(code) gives the same for tables, ignoring any higher bits.
//
// A decoder may also offer amplified<J>, which is value<J> times a power of two, gain(J), if that
// takes fewer instructions. The matrix-vector loop then divides x by the gain.
#pragma once

#include "csrc/cpu/kernel/vector.h"
#include "csrc/format.h"

namespace moe::cpu {
namespace {

template <int Bits>
struct Packing {
  static constexpr int kBits = Bits;
  static constexpr int kPerLane = Bits <= 4 ? 8 : 4;
  // A chunk is the codes of one vector.
  static constexpr int kChunk = kPerLane * kLanes;
  static constexpr int kChunkBytes = kChunk * Bits / 8;

  static MOE_INLINE Words load_chunk(const uint8_t* codes) {
    return load_fields<kPerLane * Bits>(codes);
  }

  // Moves the later half of each lane's codes to its upper 16 bits.
  static MOE_INLINE Words split_evenly(Words codes) {
    constexpr int kGap = 16 - kPerLane / 2 * Bits;
    return (codes & 0xFFFF) | (codes << kGap & 0xFFFF0000);
  }
};

template <int Bits>
struct IntegerDecoder : Packing<Bits> {
  static constexpr bool kHasBias = true;
  static constexpr uint32_t kMask = (1u << Bits) - 1;

  static MOE_INLINE float entry(int code) { return float(code & kMask); }

  template <int J>
  static MOE_INLINE Floats value(Words codes) {
#if MOE_AVX512
    if constexpr (Bits <= 4)
      return look_up_nibble([](int i) MOE_LAMBDA { return entry(i); }, codes >> J * Bits);
#endif
    return to_floats(codes >> J * Bits & kMask);
  }

  // Codes J, J + 8 / Bits, ... as the bytes of each lane.
  template <int J>
  static MOE_INLINE Words bytes(Words codes)
    requires(Bits == 4 || Bits == 8)
  {
    return codes >> J * Bits & kMask * 0x01010101;
  }

  // Masking a code where it lies saves most shifts.
  static constexpr int raise(int j) { return j % (Packing<Bits>::kPerLane / 2) * Bits; }
  static constexpr float gain(int j) { return float(1 << raise(j)); }

  template <int J>
  static MOE_INLINE Floats amplified(Words codes) {
    return to_floats(codes >> (J * Bits - raise(J)) & kMask << raise(J));
  }
};

struct E2m1Decoder : Packing<4> {
  static constexpr bool kHasBias = false;

  static MOE_INLINE float entry(int code) { return from_e2m1(code & 15); }

#if MOE_AVX512
  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    return look_up_nibble([](int i) MOE_LAMBDA { return entry(i); }, codes >> 4 * J);
  }
#else
  // Looks up the two bytes of each value's bfloat16 and zips them. All but the last step is common
  // to several J, and is computed once.
  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    // Zipping empties half a block into a whole one, so bytes 0 and 2 of each lane go first.
    constexpr Bytes kEvenFirst = vector_of<Bytes>([](int i) { return i % 8 * 2 + i % 16 / 8; });
    const Bytes index = Bytes(Words(look_up(Bytes(codes), kEvenFirst)) >> J % 2 * 4 & 0x0F0F0F0F);
    const Words pair = Words(shuffle<zipped_byte<J / 2 % 2> >(look_up(table_byte<2>(), index),
                                                              look_up(table_byte<3>(), index)));
    return Floats(J < 4 ? pair << 16 : pair & 0xFFFF0000);
  }

  template <int Byte>
  static MOE_INLINE Bytes table_byte() {
    return vector_of<Bytes>([](int i) MOE_LAMBDA { return bits_of(entry(i)) >> 8 * Byte; });
  }

  template <int Half>
  static constexpr int zipped_byte(int i) {
    return i / 16 * 16 + Half * 8 + i % 16 / 2 + i % 2 * kVectorBytes;
  }
#endif
};

struct E4m3Decoder : Packing<8> {
  static constexpr bool kHasBias = false;

  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    return amplified<J>(codes) / kE4m3Gain;
  }

  static constexpr float gain(int) { return kE4m3Gain; }

  template <int J>
  static MOE_INLINE Floats amplified(Words codes) {
    const UnsignedShorts pair = e4m3_as_float16(UnsignedShorts(J % 2 ? codes : codes << 8));
    return from_float16(halves_of<J / 2>(Words(pair)));
  }
};

// Calls body(decoder).
template <typename Body>
MOE_INLINE void with_decoder(const Format& format, Body body) {
  if (format.code == Code::e2m1) return body(E2m1Decoder{});
  if (format.code == Code::e4m3) return body(E4m3Decoder{});
  if (format.bits == 8) return body(IntegerDecoder<8>{});
  with_constant<6>(format.bits, [&](auto bits) MOE_LAMBDA { body(IntegerDecoder<bits>{}); });
}

// Code J of every lane, with its scale and bias applied.
template <typename Decoder, int J>
MOE_INLINE Floats weight(Words codes, Floats scale, Floats bias) {
  const Floats scaled = Decoder::template value<J>(codes) * scale;
  return Decoder::kHasBias ? scaled + bias : scaled;
}

}  // namespace
}  // namespace moe::cpu
