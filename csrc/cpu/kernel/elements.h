// Arrays whose type is known only at run time, to and from float32.
#pragma once

#include "csrc/cpu/kernel/vector.h"
#include "portable/minifloat.h"

namespace moe::cpu {
namespace {

constexpr int size_of(Element type) {
  if (type == Element::float32) return 4;
  return type == Element::float16 || type == Element::bfloat16 ? 2 : 1;
}

MOE_INLINE const uint8_t* element_at(const void* array, Element type, int64_t index) {
  return static_cast<const uint8_t*>(array) + index * size_of(type);
}

template <typename Stored, typename Convert>
MOE_INLINE void widen_vectors(float* target, const uint8_t* source, int64_t count,
                              Convert convert) {
  constexpr int kSize = sizeof(Stored) / kLanes;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(target + i, convert(load<Stored>(source + i * kSize)));
  if (i < count) {
    store(target + i, convert(load_first<Stored>(source + i * kSize, int(count - i) * kSize)));
  }
}

// Widens array[first, first + count). The target needs room for a whole last vector, whose spare
// lanes may be set to zero.
void widen(float* __restrict target, const void* array, Element type, int64_t first,
           int64_t count) {
  const uint8_t* __restrict source = element_at(array, type, first);
  if (type == Element::bfloat16) {
    widen_vectors<Halves>(target, source, count, [](Halves h) { return from_bfloat16(h); });
  } else if (type == Element::float16) {
    widen_vectors<Halves>(target, source, count, [](Halves h) { return from_float16(h); });
  } else if (type == Element::float32) {
    widen_vectors<Floats>(target, source, count, [](Floats f) { return f; });
  } else if (type == Element::e8m0) {
    for (int64_t i = 0; i < count; ++i) target[i] = from_e8m0(source[i]);
  } else {
    widen_vectors<Quarters>(target, source, count, [](Quarters q) {
      return from_float16(e4m3_as_float16(to_halves(q) << 8)) / kE4m3Gain;
    });
  }
}

MOE_INLINE float widen_one(const void* array, Element type, int64_t index) {
  if (type == Element::float32) return load<float>(element_at(array, type, index));
  float values[kLanes];
  widen(values, array, type, index, 1);
  return values[0];
}

MOE_INLINE float routing_weight(const void* weights, Element type, int64_t slot) {
  return type == Element::none ? 1.0f : widen_one(weights, type, slot);
}

template <typename Stored, typename Convert>
MOE_INLINE void narrow_vectors(uint8_t* target, const float* source, int count, Convert convert) {
  constexpr int kSize = sizeof(Stored) / kLanes;
  int i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(target + i * kSize, convert(load<Floats>(source + i)));
  if (i < count) {
    const Stored last = convert(load<Floats>(source + i));
    std::memcpy(target + i * kSize, &last, (count - i) * kSize);
  }
}

// Rounds into array[first, first + count). The source is read in whole vectors.
void narrow(void* array, Element type, int64_t first, const float* source, int count) {
  uint8_t* target = static_cast<uint8_t*>(array) + first * size_of(type);
  if (type == Element::bfloat16) {
    narrow_vectors<Halves>(target, source, count, [](Floats f) { return to_bfloat16(f); });
  } else if (type == Element::float16) {
    narrow_vectors<Halves>(target, source, count, [](Floats f) { return to_float16(f); });
  } else {
    std::memcpy(target, source, count * sizeof(float));
  }
}

}  // namespace
}  // namespace moe::cpu
