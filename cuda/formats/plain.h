#pragma once

#include "cuda/pairs.h"
#include "metal/formats/plain.h"

namespace moe {

// A lane's pair is one or two words, so it loads only its own.
template <typename X, typename F, typename T>
struct PairDecoder<X, F, codes::plain<T>> : AnyPairDecoder<X, F> {
  static constexpr int kWords = sizeof(T) / 2;

  MOE_FUNC static void load(const uchar* codes, uint quarter, uint (&words)[F::kBits]) {
    MOE_UNROLL
    for (int i = 0; i < 4; i++)
      load_words<4 * kWords>(codes + (4 * i + quarter) * 4 * kWords, words + i * kWords);
  }

  MOE_FUNC static Pair dequantize(const uint* words, int eighth, uint, uint2) {
    return F::Codes::pair(words + eighth * kWords, 0);
  }

  MOE_FUNC static uint decode(const uint* words, int eighth, uint, uint2) {
    if constexpr (is_same_v<T, X>) return words[eighth];
    return Packed<X>::of(dequantize(words, eighth, 0, {}));
  }
};

}  // namespace moe
