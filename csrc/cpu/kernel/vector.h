// The widest vector that this translation unit's flags allow, and the operations that the
// compilers' vector extensions cannot express.
//
// Everything in this folder has internal linkage and calls no inline function of the standard
// library, so that code built for one instruction set cannot be linked into another's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
// GCC 12 warns about the undefined vectors that its own intrinsics pass around.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define MOE_INLINE inline __attribute__((always_inline))
#define MOE_NOINLINE __attribute__((noinline))
#define MOE_LAMBDA __attribute__((always_inline))
#define MOE_UNROLL _Pragma("GCC unroll 16")

namespace moe::cpu {
namespace {

#if defined(__AVX512BF16__)
#define MOE_AVX512 1
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
#define MOE_AVX2 1
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
#define MOE_NEON 1
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr int kVectorBytes = 4 * kLanes;
constexpr int kCacheLine = 64;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(kVectorBytes)));
using Quarters = uint8_t __attribute__((vector_size(kLanes)));
using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t divide_up(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return divide_up(value, step) * step; }

template <int Value>
struct Constant {
  constexpr operator int() const { return Value; }
};

// Calls body(0) ... body(Count - 1) with arguments that can be template arguments.
template <int Count, typename Body>
MOE_INLINE void unrolled(Body body) {
  [&]<int... Index>(std::integer_sequence<int, Index...>)
      MOE_LAMBDA { (body(Constant<Index>{}), ...); }(std::make_integer_sequence<int, Count>{});
}

// Calls body(value), for a value in [1, Most], as a constant.
template <int Most, typename Body>
MOE_INLINE void with_constant(int value, Body body) {
  unrolled<Most>([&](auto index) MOE_LAMBDA {
    if (value == index + 1) body(Constant<index + 1>{});
  });
}

// The vector whose element i is element(i).
template <typename Vector, typename Function>
MOE_INLINE constexpr Vector vector_of(Function element) {
  using Scalar = std::remove_cvref_t<decltype(Vector{}[0])>;
  return [&]<int... Index>(std::integer_sequence<int, Index...>) MOE_LAMBDA {
    return Vector{Scalar(element(Index))...};
  }(std::make_integer_sequence<int, sizeof(Vector) / sizeof(Scalar)>{});
}

constexpr Ints kLaneNumbers = vector_of<Ints>([](int lane) { return lane; });

// Subtracting zero changes no value, so it compiles to the bare broadcast.
MOE_INLINE Floats splat(float value) { return value - Floats{}; }

template <typename Vector>
MOE_INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof(vector));
  return vector;
}

template <typename Vector>
MOE_INLINE void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof(vector));
}

// Keeps the compiler from loading a vector again for each use.
MOE_INLINE Words in_register(Words vector) {
#if defined(__x86_64__)
  asm("" : "+v"(vector));
#endif
  return vector;
}

// Loads at least `Count` bytes that are on their way from memory. MLX's buffers do not start on a
// cache line, and loads that span two missing weight rows cost up to half the bandwidth. So a
// vector is loaded only once, and a wide one in halves.
template <int Count>
MOE_INLINE Words load_streamed(const uint8_t* source) {
#if MOE_AVX512
  __m512i bytes = _mm512_castsi256_si512(load<__m256i>(source));
  if constexpr (Count > 32) bytes = _mm512_inserti64x4(bytes, load<__m256i>(source + 32), 1);
  return in_register(Words(bytes));
#else
  return in_register(load<Words>(source));
#endif
}

// Reads only `bytes` bytes, and gives zeros after them.
template <typename Vector>
MOE_INLINE Vector load_first(const void* source, int bytes) {
#if MOE_AVX512
  const __m512i loaded = _mm512_maskz_loadu_epi8((uint64_t(1) << bytes) - 1, source);
  return load<Vector>(&loaded);
#else
  Vector vector{};
  std::memcpy(&vector, source, bytes);
  return vector;
#endif
}

// Copies, and pads with zeros to a whole vector. For short runs, memcpy is slow to start.
MOE_INLINE void copy_bytes(void* target, const void* source, int64_t bytes) {
  uint8_t* to = static_cast<uint8_t*>(target);
  const uint8_t* from = static_cast<const uint8_t*>(source);
  int64_t at = 0;
  for (; at + kVectorBytes <= bytes; at += kVectorBytes)
    store(to + at, load_streamed<kVectorBytes>(from + at));
  if (at < bytes) store(to + at, load_first<Words>(from + at, bytes - at));
}

// Zeroes the lanes from `count` on, whatever they hold.
template <typename Vector>
MOE_INLINE Vector keep_first(Vector vector, int count) {
  return Vector(Ints(vector) & (kLaneNumbers < count));
}

// Bit i says whether lane i of a comparison is true.
MOE_INLINE uint32_t lane_bits(Ints mask) {
#if MOE_AVX2
  return _mm256_movemask_ps(__m256(mask));
#else
  uint32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= mask[i] & 1u << i;
  return bits;
#endif
}

// An address to prefetch need not lie in any buffer, so it is not a pointer.
enum class Cache { second = 2, first = 3 };

template <Cache Level>
MOE_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, int(Level));
}

// Element i of the result is element Source(i) of a followed by b.
template <auto Source, typename Vector>
MOE_INLINE Vector shuffle(Vector a, Vector b) {
  return [&]<int... Index>(std::integer_sequence<int, Index...>) MOE_LAMBDA {
    return __builtin_shufflevector(a, b, Source(Index)...);
  }(std::make_integer_sequence<int, sizeof(Vector) / sizeof(a[0])>{});
}

template <int Distance, int Side>
constexpr int exchanged_lane(int lane) {
  return (lane & Distance ? kLanes + lane - Distance : lane) + Side * Distance;
}

// One round of a transposition: a's odd runs of `Distance` lanes trade places with b's even runs.
template <int Distance, typename Vector>
MOE_INLINE void exchange(Vector& a, Vector& b) {
  const Vector first = shuffle<exchanged_lane<Distance, 0>>(a, b);
  b = shuffle<exchanged_lane<Distance, 1>>(a, b);
  a = first;
}

template <int Distance = 1, typename Vector>
MOE_INLINE void transpose(Vector (&square)[kLanes]) {
  MOE_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & Distance)) exchange<Distance>(square[i], square[i + Distance]);
  }
  if constexpr (2 * Distance < kLanes) transpose<2 * Distance>(square);
}

// Lane i of the result combines the lanes of vectors[i].
template <int Count = kLanes, typename Vector, typename Combine>
MOE_INLINE Vector reduce_each(const Vector* vectors, Combine combine) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    Vector a = reduce_each<Count / 2>(vectors, combine);
    Vector b = reduce_each<Count / 2>(vectors + Count / 2, combine);
    exchange<Count / 2>(a, b);
    return combine(a, b);
  }
}

MOE_INLINE Floats sum_each(const Floats* vectors) {
  return reduce_each(vectors, [](Floats a, Floats b) MOE_LAMBDA { return a + b; });
}

template <int Parity>
constexpr int alternate_lane(int lane) {
  return 2 * lane + Parity;
}

// Deals consecutive elements out like cards: element i goes to vector i % Count.
template <typename Vector, int Count>
MOE_INLINE void deal(const void* source, Vector (&vectors)[Count]) {
  MOE_UNROLL
  for (int i = 0; i < Count; ++i)
    vectors[i] = load<Vector>(static_cast<const char*>(source) + i * kVectorBytes);
  MOE_UNROLL
  for (int dealt = 1; dealt < Count; dealt *= 2) {
    Vector next[Count];
    MOE_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      next[i] = shuffle<alternate_lane<0>>(vectors[2 * i], vectors[2 * i + 1]);
      next[i + Count / 2] = shuffle<alternate_lane<1>>(vectors[2 * i], vectors[2 * i + 1]);
    }
    MOE_UNROLL
    for (int i = 0; i < Count; ++i) vectors[i] = next[i];
  }
}

// Lane i is values[index[i]]. Indices are below kLanes / 2, and a whole vector may be read.
MOE_INLINE Floats spread(const float* values, Ints index) {
#if MOE_AVX512
  return _mm512_permutexvar_ps(__m512i(index), load<Floats>(values));
#elif MOE_AVX2
  const __m128 first = _mm_loadu_ps(values);
  return _mm256_permutevar_ps(_mm256_set_m128(first, first), __m256i(index));
#elif MOE_NEON
  return Floats(vqtbl1q_u8(load<uint8x16_t>(values), uint8x16_t(index * 0x04040404 + 0x03020100)));
#else
  return index == 0 ? splat(values[0]) : splat(values[1]);
#endif
}

// Looks bytes up within each 16-byte block of `table`.
MOE_INLINE Bytes look_up(Bytes table, Bytes index) {
#if MOE_AVX512
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
#elif MOE_AVX2
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
#elif MOE_NEON
  return Bytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index)));
#else
  Bytes found;
  for (int i = 0; i < kVectorBytes; ++i) found[i] = table[index[i]];
  return found;
#endif
}

// Lane i starts with field First + i of a little-endian stream of `Bits`-bit fields. Its higher
// bits are arbitrary, and up to two vectors' worth of the stream may be read.
template <int Bits, int First = 0>
MOE_INLINE Words load_fields(const uint8_t* stream) {
  if constexpr (Bits == 32) return load_streamed<kVectorBytes>(stream + 4 * First);
  constexpr auto byte_of = [](int lane) { return (First + lane) * Bits / 8; };
  constexpr Words shifts = vector_of<Words>([](int lane) { return (First + lane) * Bits % 8; });
#if MOE_AVX512
  constexpr Bytes index = vector_of<Bytes>([=](int i) { return byte_of(i / 4) + i % 4; });
  const Words bytes = load_streamed<(First + kLanes) * Bits / 8>(stream);
  return Words(_mm512_permutexvar_epi8(__m512i(index), __m512i(bytes))) >> shifts;
#elif MOE_AVX2 || MOE_NEON
  // The lane at whose byte the second block of 16 starts. One broadcast is cheaper than two loads.
  constexpr int kSecond = Bits <= 16 && Bits * First % 8 == 0 ? 0 : 4;
  constexpr Bytes index = vector_of<Bytes>(
      [=](int i) { return (byte_of(i / 4) - byte_of(i / 16 * kSecond) + i % 4) % 16; });
#if MOE_AVX2
  const __m128i first = load<__m128i>(stream + byte_of(0));
  const Bytes blocks = Bytes(kSecond ? _mm256_set_m128i(load<__m128i>(stream + byte_of(4)), first)
                                     : _mm256_broadcastsi128_si256(first));
#else
  const Bytes blocks = load<Bytes>(stream + byte_of(0));
#endif
  return Words(look_up(blocks, index)) >> shifts;
#else
  return vector_of<Words>(
      [&](int lane) MOE_LAMBDA { return load<uint32_t>(stream + byte_of(lane)) >> shifts[lane]; });
#endif
}

MOE_INLINE Floats to_floats(Words small) { return __builtin_convertvector(Ints(small), Floats); }

// The low (0) or high (1) half of each lane. Asking for both shares the shuffles.
template <int Which>
MOE_INLINE Halves halves_of(Words words) {
#if MOE_AVX512
  constexpr Shorts index = vector_of<Shorts>([](int i) { return i % 16 * 2 + i / 16; });
  return Halves(
      _mm512_extracti64x4_epi64(_mm512_permutexvar_epi16(__m512i(index), __m512i(words)), Which));
#elif MOE_AVX2
  constexpr Bytes index =
      vector_of<Bytes>([](int i) { return i % 8 / 2 * 4 + i % 16 / 8 * 2 + i % 2; });
  const __m256i sorted =
      _mm256_permute4x64_epi64(__m256i(look_up(Bytes(words), index)), 0b11011000);
  return Halves(Which ? _mm256_extracti128_si256(sorted, 1) : _mm256_castsi256_si128(sorted));
#else
  return __builtin_convertvector(words >> 16 * Which, Halves);
#endif
}

MOE_INLINE Halves to_halves(Quarters bytes) {
#if MOE_AVX512
  return Halves(_mm256_cvtepu8_epi16(__m128i(bytes)));
#elif MOE_AVX2
  return Halves(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(int64_t(bytes))));
#else
  return __builtin_convertvector(bytes, Halves);
#endif
}

MOE_INLINE void store_low_bytes(uint8_t* target, Words words) {
#if MOE_AVX512
  store(target, _mm512_cvtepi32_epi8(__m512i(words)));
#elif MOE_AVX2
  store(target, _mm_cvtsi128_si64(_mm_shuffle_epi8(__m128i(halves_of<0>(words)),
                                                   _mm_set1_epi64x(0x0E0C0A0806040200))));
#else
  store(target, __builtin_convertvector(words, Quarters));
#endif
}

MOE_INLINE Words to_words(Halves halves) {
#if MOE_AVX512
  return Words(_mm512_cvtepu16_epi32(__m256i(halves)));
#elif MOE_AVX2
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

MOE_INLINE Floats from_float16(Halves halves) {
#if MOE_AVX512
  return _mm512_cvtph_ps(__m256i(halves));
#elif MOE_AVX2
  return _mm256_cvtph_ps(__m128i(halves));
#elif MOE_NEON
  return vcvt_f32_f16(float16x4_t(halves));
#else
  const Words bits = to_words(halves), magnitude = bits & 0x7FFF;
  const Words normal = (magnitude << 13) + (112 << 23);
  const Words finite = magnitude < 0x400 ? Words(to_floats(magnitude) * 0x1p-24f) : normal;
  return Floats((magnitude < 0x7C00 ? finite : normal | 0x7F800000) | (bits & 0x8000) << 16);
#endif
}

MOE_INLINE Halves to_float16(Floats values) {
#if MOE_AVX512
  return Halves(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif MOE_AVX2
  return Halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif MOE_NEON
  return Halves(vcvt_f16_f32(values));
#else
  const Words magnitude = Words(values) & 0x7FFFFFFF;
  // Floats just above one half are as far apart as float16's subnormals.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - Words(splat(0.5f));
  const Words normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  Words bits = Floats(magnitude) < 0x1p-14f ? subnormal : normal;
  bits = Floats(magnitude) < 0x1p16f ? bits : Words{} + 0x7C00;
  bits = values == values ? bits : Words{} + 0x7E00;
  return halves_of<0>(bits | (Words(values) >> 16 & 0x8000));
#endif
}

// With its exponent one bit lower, an e4m3 code is the float16 of its value times this, subnormals
// included.
constexpr float kE4m3Gain = 1.0f / 256;

// Converts the e4m3 code in the high byte of each 16-bit element, whose low byte is zero.
template <typename Vector>
MOE_INLINE Vector e4m3_as_float16(Vector codes) {
  using Signed = decltype(codes < codes);
  const Vector moved = Vector(Signed(codes) >> 1);
  // The exponent's top bit is now a copy of the sign. This clears it, unless NaN's seven ones carry
  // into it, which makes float16's NaN.
  return moved ^ ((moved + 0x80) & 0x4000);
}

MOE_INLINE Floats from_bfloat16(Halves halves) { return Floats(to_words(halves) << 16); }

MOE_INLINE Halves to_bfloat16(Floats values) {
  const Words bits = Words(values), rounded = bits + 0x7FFF + (bits >> 16 & 1);
  return halves_of<1>(values == values ? rounded : bits | 0x400000);
}

#if MOE_AVX512
// Gives entry(the low four bits of each lane).
template <typename Entry>
MOE_INLINE Floats look_up_nibble(Entry entry, Words index) {
  return _mm512_permutexvar_ps(__m512i(index), vector_of<Floats>(entry));
}
#endif

}  // namespace
}  // namespace moe::cpu
