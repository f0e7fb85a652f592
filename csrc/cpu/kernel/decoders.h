// A decoder turns codes into unscaled values. Each lane of its input holds `kPerLane` consecutive
// codes, and value<J> gives code J of every lane. The loops know nothing else about a format.
// For codes of up to six bits, entry(code) gives the same for tables, ignoring any higher bits.
//
// A decoder may also offer amplified<J>, which is value<J> times a power of two, gain(J), if that
// takes fewer instructions. The matrix-vector loop then divides x by the gain. One whose values are
// small integers offers them as bytes<J> and shorts<J>, for the loops that take x as integers.
#pragma once

#include "csrc/cpu/kernel/vector.h"
#include "csrc/format.h"

namespace moe::cpu {
namespace {

constexpr int codes_per_lane(int bits) { return bits <= 4 ? 8 : 4; }

template <int Bits>
struct Packing {
  static constexpr int kBits = Bits;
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

  // Codes J, J + kPerLane / 4, ... as the bytes of each lane.
  template <int J>
  static MOE_INLINE Words bytes(Words codes) {
    return Packing<Bits>::split_into_bytes(codes) >> J * Bits & kMask * 0x01010101;
  }

  // Codes J and J + kPerLane / 2 as the halves of each lane.
  template <int J>
  static MOE_INLINE Words shorts(Words codes) {
    return Packing<Bits>::split_evenly(codes) >> J * Bits & kMask * 0x00010001;
  }

  // Masking a code where it lies saves most shifts.
  static constexpr int raise(int j) { return j % (Packing<Bits>::kPerLane / 2) * Bits; }
  static constexpr float gain(int j) { return float(1 << raise(j)); }

  template <int J>
  static MOE_INLINE Floats amplified(Words codes) {
    return to_floats(codes >> (J * Bits - raise(J)) & kMask << raise(J));
  }
};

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
  return Bytes(IntegerDecoder<4>::bytes<Which>(codes));
}

struct E2m1Decoder : Packing<4> {
  static constexpr bool kHasBias = false;

  static MOE_INLINE float entry(int code) { return from_e2m1(code & 15); }

  // As IntegerDecoder's, but signed, and this many times the values.
  static constexpr float kIntegerGain = 2;

  template <int J>
  static MOE_INLINE Words bytes(Words codes) {
    return Words(look_up_byte([](int i) MOE_LAMBDA { return int(entry(i) * kIntegerGain); },
                              nibbles<J>(codes)));
  }

  template <int J>
  static MOE_INLINE Words shorts(Words codes) {
    return Words(Shorts(UnsignedShorts(bytes<J % 2>(codes)) << (J < 2 ? 8 : 0)) >> 8);
  }

#if MOE_AVX512
  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    return look_up_nibble([](int i) MOE_LAMBDA { return entry(i); }, codes >> 4 * J);
  }
#else
  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    const auto byte = [](int shift) MOE_LAMBDA {
      return [=](Words sorted) MOE_LAMBDA {
        return look_up_byte([=](int i) MOE_LAMBDA { return bits_of(entry(i)) >> shift; },
                            nibbles<J % 2>(sorted));
      };
    };
    return through_bfloat16<J / 2>(codes, byte(16), byte(24));
  }
#endif
};

struct E4m3Decoder : Packing<8> {
  static constexpr bool kHasBias = false;

#if MOE_AVX2
  // AVX2 is slow to gather float16 from its two halves. So each byte of a bfloat16 comes from one
  // nibble, as for a normal code, and is then put right for NaN, zero and the subnormals.
  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    const auto low = [](Words sorted) MOE_LAMBDA {
      return Bytes(sorted << 4 & 0xF0F0F0F0) + correction<0>(sorted);
    };
    const auto high = [](Words sorted) MOE_LAMBDA {
      const auto entry = [](int i) MOE_LAMBDA { return as_if_normal(i << 4) >> 8; };
      return look_up_byte(entry, nibbles<1>(sorted)) + correction<8>(sorted);
    };
    return through_bfloat16<J>(codes, low, high);
  }

  static constexpr uint32_t as_if_normal(int code) {
    return (code & 0x80) << 8 | (((code & 0x7F) << 4) + ((127 - 7) << 7));
  }

  template <int Shift>
  static MOE_INLINE Bytes correction(Words codes) {
    // Adding one takes NaN round to just before the other irregular codes.
    const Bytes next = (Bytes(codes) + 1) & 0x7F;
    const auto entry = [](int i) MOE_LAMBDA {
      const int code = (i - 1) & 0x7F;
      return (bits_of(from_e4m3(code)) >> 16 >> Shift) - (as_if_normal(code) >> Shift);
    };
    return look_up_byte(entry, Bytes(_mm256_min_epu8(__m256i(next), _mm256_set1_epi8(15))));
  }
#else
  template <int J>
  static MOE_INLINE Floats value(Words codes) {
    return amplified<J>(codes) / kE4m3Gain;
  }

  static constexpr float gain(int) { return kE4m3Gain; }

  template <int J>
  static MOE_INLINE Floats amplified(Words codes) {
    const UnsignedShorts both = UnsignedShorts(codes);
    const UnsignedShorts pair = e4m3_as_float16(J % 2 ? both & 0xFF00 : both << 8);
    return from_float16(halves_of<J / 2>(Words(pair)));
  }
#endif
};

// Calls body(decoder).
template <typename Body>
MOE_INLINE void with_decoder(const Format& format, Body body) {
  if (format.code == Code::e2m1) return body(E2m1Decoder{});
  if (format.code == Code::e4m3) return body(E4m3Decoder{});
  if (format.bits == 8) return body(IntegerDecoder<8>{});
  with_constant<6>(format.bits, [&](auto bits) MOE_LAMBDA { body(IntegerDecoder<bits>{}); });
}

// The value of a code whose integer is 1.
constexpr float integer_step(const Format& format) {
  return format.code == Code::e2m1 ? 1 / E2m1Decoder::kIntegerGain : 1;
}

// The codes that step J multiplies, for an integer Dot that takes `BK` to a lane.
template <typename Decoder, int Depth, int J>
MOE_INLINE Words integers(Words codes) {
  if constexpr (Depth == 4) {
    return Decoder::template bytes<J>(codes);
  } else {
    return Decoder::template shorts<J>(codes);
  }
}

// Code J of every lane, with its scale and bias applied.
template <typename Decoder, int J>
MOE_INLINE Floats weight(Words codes, Floats scale, Floats bias) {
  const Floats scaled = Decoder::template value<J>(codes) * scale;
  return Decoder::kHasBias ? scaled + bias : scaled;
}

}  // namespace
}  // namespace moe::cpu
