// A multiplying lane's view of one weight line in shared memory. Four lanes share each line.
#pragma once

#include "cuda/pairs.h"
#include "cuda/streams.h"

namespace moe {

template <typename S, typename F, int Depth, int Span>
struct LineReader {
  using Codes = CodeStream<S, F, Depth>;
  using Scales = ScaleStream<S, F, Span>;
  using Decoder = PairDecoder<typename S::X, F>;
  using Stored = typename F::Stored;
  static constexpr int kStepBytes = ceil_div(Depth, F::kGroup) * sizeof(Stored);
  static constexpr int kWords = ceil_div(kStepBytes, 4);
  static constexpr bool kIsAligned = sizeof(Stored) == 4 || (!S::kRagged && kStepBytes % 4 == 0);
  // Widening a one-byte scale takes a while, so the four lanes share that work.
  static constexpr bool kSharesScales = sizeof(Stored) == 1;

  uint index;
  uint line_address;
  uint scales[kWords];
  uint biases[kWords];

  template <int Step>
  MOE_FUNC LineReader(Side<F, Step> side, uint index)
      : index(index), line_address(size_t(side.line(index).scales)) {}

  MOE_FUNC void begin_step(const uchar* buffer, int first_k) {
    const uint span_k = uint(first_k) / Span * Span;
    const uint at = Scales::skew(line_address, span_k) +
                    (uint(first_k) / F::kGroup - span_k / F::kGroup) * sizeof(Stored);
    load(buffer + index * Scales::kStride, at, scales);
    if (F::kHasBias) load(buffer + Scales::kBiasesAt + index * Scales::kStride, at, biases);
    if constexpr (kSharesScales) {
      MOE_UNROLL
      for (uint& word : scales) {
        word = Decoder::prepare({word >> threadIdx.x % 4 * 8 & 0xFF}).x;
      }
    }
  }

  MOE_FUNC static void load(const uchar* line, uint at, uint (&words)[kWords]) {
    if constexpr (kIsAligned) {
      // Ragged lines of float32 scales are aligned only to a word.
      constexpr int kAtOnce = S::kRagged ? 1 : kWords;
      MOE_UNROLL
      for (int i = 0; i < kWords; i += kAtOnce)
        load_words<4 * kAtOnce>(line + at + 4 * i, words + i);
    } else {
      const uint* around = reinterpret_cast<const uint*>(line + (at & ~3u));
      MOE_UNROLL
      for (int i = 0; i < kWords; i++) words[i] = __funnelshift_r(around[i], around[i + 1], 8 * at);
    }
  }

  MOE_FUNC uint2 scale(int group) const {
    if constexpr (kSharesScales) {
      return {__shfl_sync(~0u, scales[group / 4], group % 4, 4)};
    } else {
      constexpr int kPerWord = 4 / sizeof(Stored);
      const auto of = [&](const uint* words) {
        using Part = cuda::std::conditional_t<kPerWord == 1, uint, ushort>;
        return uint(
            as_type<cuda::std::array<Part, kPerWord>>(words[group / kPerWord])[group % kPerWord]);
      };
      return Decoder::prepare({of(scales), F::kHasBias ? of(biases) : 0});
    }
  }

  // Decodes this lane's four pairs out of the step's 32 weights from `k` on.
  MOE_FUNC void decode(const uchar* codes, int k, int side, uint (&weights)[2][4]) const {
    uint words[F::kBits];
    load_words<4 * F::kBits>(codes + index * Codes::kStride + k / 8 * F::kBits, words);
    uint2 own;
    MOE_UNROLL
    for (int eighth = 0; eighth < 4; eighth++) {
      if (8 * eighth % F::kGroup == 0) own = scale((k + 8 * eighth) / F::kGroup);
      weights[eighth / 2][eighth % 2 * 2 + side] =
          Decoder::decode(words, eighth, threadIdx.x % 4, own);
    }
  }
};

}  // namespace moe
