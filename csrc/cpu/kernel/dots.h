// The ways to multiply and add. An operand's lane holds `kDepth` values, and a lane of the sum
// gains all their products.
#pragma once

#include "csrc/cpu/kernel/vector.h"
#include "portable/minifloat.h"

namespace moe::cpu {
namespace {

// The widest codes that two vectors of bfloat16 can hold a table for.
constexpr int kMostTableBits = 6;

struct FloatDot {
  using Sum = Floats;
  static constexpr int kDepth = 1;
  static MOE_INLINE Words operand(const Floats* values) { return Words(values[0]); }
  static MOE_INLINE Floats add(Floats sum, Words a, Words b) { return sum + Floats(a) * Floats(b); }
};

#if MOE_AVX512
struct BFloatDot {
  using Sum = Floats;
  static constexpr int kDepth = 2;
  static MOE_INLINE Words operand(const Floats* values) {
    constexpr Shorts zip = vector_of<Shorts>([](int i) { return i / 2 + i % 2 * kLanes; });
    const __m512bh rounded = _mm512_cvtne2ps_pbh(values[1], values[0]);
    return Words(_mm512_permutexvar_epi16(__m512i(zip), __m512i(rounded)));
  }
  static MOE_INLINE Floats add(Floats sum, Words a, Words b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
  // The operand whose values are the decoder's entries for the code that starts each half lane.
  template <typename Decoder>
  static MOE_INLINE Words look_up(Words codes) {
    static_assert(Decoder::kBits <= kMostTableBits);
    const auto table = [](int first) MOE_LAMBDA {
      return __m512i(vector_of<Shorts>(
          [=](int i) MOE_LAMBDA { return bits_of(Decoder::entry(first + i)) >> 16; }));
    };
    if constexpr (Decoder::kBits <= 5)
      return Words(_mm512_permutexvar_epi16(__m512i(codes), table(0)));
    return Words(_mm512_permutex2var_epi16(table(0), __m512i(codes), table(32)));
  }
};
#endif

#if MOE_AVX512 || MOE_AVX2 || (MOE_NEON && defined(__ARM_FEATURE_DOTPROD))
#define MOE_BYTE_DOT 1

// Unsigned codes times signed bytes.
struct ByteDot {
  using Sum = Ints;
  static constexpr int kDepth = 4;
  // For 8-bit codes, AVX2's instruction would saturate and NEON's would see a sign.
  static constexpr bool kTakesWholeBytes = kLanes == 16;

  static MOE_INLINE Ints add(Ints sum, Words codes, Words x) {
#if MOE_AVX512
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(x)));
#elif MOE_AVX2
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(codes), __m256i(x));
    return sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
    return vdotq_s32(sum, int8x16_t(codes), int8x16_t(x));
#endif
  }
};
#endif

#if MOE_AVX2
// Without a bfloat16 multiplier, 16-bit integers are the fastest way to keep all of x's bits.
#define MOE_SHORT_DOT 1

struct ShortDot {
  using Sum = Ints;
  static constexpr int kDepth = 2, kMostShift = 0;

  static MOE_INLINE Ints add(Ints sum, Words codes, Words x) {
    // Left free to reorder integer sums, GCC runs out of registers.
    return Ints(in_register(Words(sum) + Words(_mm256_madd_epi16(__m256i(codes), __m256i(x)))));
  }
};

// Also shifts each code by a part of its x's exponent, so that x may span seven more bits.
struct ShiftedDot : ShortDot {
  static constexpr int kMostShift = 7;

  // Codes are signed bytes. In each pair of bytes, one power is zero, which hides that code.
  static MOE_INLINE Words shift(Words codes, Words powers) {
    return Words(_mm256_maddubs_epi16(__m256i(powers), __m256i(codes)));
  }
};
#endif

template <typename Dot>
constexpr bool kInteger = std::is_same_v<typename Dot::Sum, Ints>;
template <typename Dot>
constexpr bool kExact = kInteger<Dot> && Dot::kDepth == 2;
template <typename Dot>
constexpr bool kShifted = requires { &Dot::shift; };

}  // namespace
}  // namespace moe::cpu
