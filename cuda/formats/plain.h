#pragma once

#include "cuda/pairs.h"
#include "metal/formats/plain.h"

namespace moe {

// A lane's pair is one word, so it loads only its own.
template <typename X, typename F, typename T>
struct PairDecoder<X, F, codes::plain<T>> : AnyPairDecoder<X, F> {
  static_assert(sizeof(T) == 2, "float32 weights take the other loop");

  MOE_FUNC static void load(const uchar* codes, uint quarter, uint (&words)[F::kBits]) {
    MOE_UNROLL
    for (int i = 0; i < 4; i++) words[i] = reinterpret_cast<const uint*>(codes)[4 * i + quarter];
  }

  MOE_FUNC static uint decode(const uint* words, int eighth, uint, uint2) {
    if constexpr (is_same_v<T, X>) return words[eighth];
    return Packed<X>::of(unpacked<T>(words + eighth, 0), unpacked<T>(words + eighth, 1));
  }
};

}  // namespace moe
