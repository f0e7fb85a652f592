// The vocabulary that every shader shares: its place in the grid, and wide loads and stores.
#pragma once

#include "portable/grid.h"
#include "portable/minifloat.h"

#if defined(__METAL_VERSION__)
#include <metal_atomic>
#include <metal_simdgroup>
#include <metal_stdlib>
#define MOE_UNROLL _Pragma("clang loop unroll(full)")
// Declares memory that a threadgroup shares. Pointers to it take Metal's own qualifier.
#define MOE_THREADGROUP_VARIABLE threadgroup

namespace moe {
MOE_FUNC uint masked_or(uint bits, uint mask, uint others) { return (bits & mask) | others; }
}  // namespace moe
#endif

using namespace metal;

namespace moe {

MOE_CONSTANT int kSimdSize = 32;

MOE_FUNC long flat_position(uint3 group) { return long(group.y) * kGridWidth + long(group.x); }

MOE_FUNC constexpr int ceil_div(int count, int size) { return count / size + (count % size != 0); }

MOE_FUNC uint lanes_where(bool condition) {
  return uint(static_cast<simd_vote::vote_t>(simd_ballot(condition)));
}

// Splits a flat position in two. Dividing in 32 bits where that is enough is far cheaper on a GPU.
struct Quotient {
  long whole;
  int rest;
};

MOE_FUNC Quotient divided(long position, int size) {
  const long whole = (position >> 32) == 0 ? long(uint(position) / uint(size)) : position / size;
  return Quotient{whole, int(position - whole * size)};
}

// Loads `Bytes` bytes, an even number, from an address aligned to the largest power of two that
// divides `Bytes`, up to 16.
template <int Bytes>
MOE_FUNC void load_words(const device uchar* from, thread uint* words) {
  if constexpr (Bytes % 16 == 0) {
    MOE_UNROLL
    for (int i = 0; i < Bytes / 16; i++) {
      const uint4 four = reinterpret_cast<const device uint4*>(from)[i];
      words[4 * i] = four.x;
      words[4 * i + 1] = four.y;
      words[4 * i + 2] = four.z;
      words[4 * i + 3] = four.w;
    }
  } else if constexpr (Bytes % 8 == 0) {
    MOE_UNROLL
    for (int i = 0; i < Bytes / 8; i++) {
      const uint2 two = reinterpret_cast<const device uint2*>(from)[i];
      words[2 * i] = two.x;
      words[2 * i + 1] = two.y;
    }
  } else if constexpr (Bytes % 4 == 0) {
    MOE_UNROLL
    for (int i = 0; i < Bytes / 4; i++) words[i] = reinterpret_cast<const device uint*>(from)[i];
  } else {
    MOE_UNROLL
    for (int i = 0; i < Bytes / 2; i++) {
      const uint part = reinterpret_cast<const device ushort*>(from)[i];
      words[i / 2] = i % 2 == 0 ? part : words[i / 2] | (part << 16);
    }
  }
}

// Element `i` of the values of type T that are packed in `words`.
template <typename T>
MOE_FUNC float unpacked(const thread uint* words, int i) {
  if constexpr (is_same_v<T, float>) {
    return as_type<float>(words[i]);
  } else if constexpr (is_same_v<T, bfloat>) {
    return as_type<float>(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000u);
  } else {
    return float(as_type<half>(ushort(words[i / 2] >> (16 * (i % 2)))));
  }
}

// Adjacent elements, kept as they were loaded. `Count` is 1, 4 or a multiple of 8, at an address
// aligned to their size or to 16 bytes.
template <typename T, int Count>
struct Elements {
  uint words[(Count * sizeof(T) + 3) / 4];

  MOE_FUNC void load(const device T* from) thread {
    load_words<int(Count * sizeof(T))>(reinterpret_cast<const device uchar*>(from), words);
  }
  MOE_FUNC float at(int i) const thread { return unpacked<T>(words, i); }

  // The `i`-th 16 bytes that they fill as `To`, which is T or float.
  template <typename To>
  MOE_FUNC uint4 as(int i) const thread {
    if constexpr (is_same_v<To, T>) {
      return uint4{words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    } else {
      return uint4{bits_of(at(4 * i)), bits_of(at(4 * i + 1)), bits_of(at(4 * i + 2)),
                   bits_of(at(4 * i + 3))};
    }
  }
};

template <typename T, int Count>
MOE_FUNC void load_floats(const device T* from, thread float* values) {
  Elements<T, Count> elements;
  elements.load(from);
  MOE_UNROLL
  for (int i = 0; i < Count; i++) values[i] = elements.at(i);
}

// The first 16 bytes' worth of `values`, rounded to T.
template <typename T>
MOE_FUNC uint4 packed(const thread float* values) {
  uint words[4];
  MOE_UNROLL
  for (int i = 0; i < 4; i++) {
    if constexpr (is_same_v<T, float>) {
      words[i] = as_type<uint>(values[i]);
    } else {
      const uint low = as_type<ushort>(static_cast<T>(values[2 * i]));
      const uint high = as_type<ushort>(static_cast<T>(values[2 * i + 1]));
      words[i] = low | (high << 16);
    }
  }
  return uint4{words[0], words[1], words[2], words[3]};
}

template <typename T, int Count>
MOE_FUNC void store_floats(const thread float* values, device T* to) {
  if constexpr (Count == 1) {
    to[0] = static_cast<T>(values[0]);
  } else {
    constexpr int kPerVector = 16 / sizeof(T);
    MOE_UNROLL
    for (int i = 0; i < Count / kPerVector; i++) {
      reinterpret_cast<device uint4*>(to)[i] = packed<T>(values + i * kPerVector);
    }
  }
}

// For small side inputs, whose type is not worth a specialisation.
MOE_FUNC float read_float(const device uchar* array, Element type, size_t index) {
  if (type == Element::float32) return reinterpret_cast<const device float*>(array)[index];
  if (type == Element::float16) return float(reinterpret_cast<const device half*>(array)[index]);
  return float(reinterpret_cast<const device bfloat*>(array)[index]);
}

MOE_FUNC float routing_weight(const device uchar* weights, Element type, int slot) {
  return type == Element::none ? 1.0f : read_float(weights, type, size_t(slot));
}

struct ShaderMath {
  MOE_FUNC static float exp(float value) { return precise::exp(value); }
  MOE_FUNC static float log(float value) { return precise::log(value); }
  MOE_FUNC static float sqrt(float value) { return precise::sqrt(value); }
  MOE_FUNC static float tanh(float value) { return precise::tanh(value); }
  MOE_FUNC static float divide(float top, float bottom) { return top / bottom; }
};

}  // namespace moe
