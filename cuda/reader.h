// A consumer lane's view of one weight row in shared memory. Four lanes share each weight row.
#pragma once

#include "cuda/pairs.h"
#include "cuda/streams.h"

namespace moe {

// It reads `Slice` weights of a step that is `BK` deep.
template <typename S, typename F, int BK, int Span, int Slice, bool Lifts>
struct RowReader {
  using Codes = CodeStream<S, F, BK>;
  using Scales = ScaleStream<S, F, Span>;
  using Decoder = PairDecoder<typename S::X, F>;
  using Stored = typename F::Stored;
  static constexpr int kScaleBytes = ceil_div(Slice, F::kGroup) * sizeof(Stored);
  static constexpr int kWords = ceil_div(kScaleBytes, 4);
  static constexpr bool kIsAligned = sizeof(Stored) == 4 || (!S::kRagged && kScaleBytes % 4 == 0);
  // Widening a one-byte scale takes a while, so the four lanes share that work.
  static constexpr bool kSharesScales = F::kHasScale && sizeof(Stored) == 1 && !Lifts;

  const uchar* codes;
  uint scales[kWords];
  uint biases[kWords];
  bool has_large_scale = false;

  // For the slice from `k` on, in weight row `index` of the half.
  template <int Step>
  MOE_FUNC RowReader(WeightHalf<F, Step> part, uint index, const uchar* stage, const uchar* buffer,
                     uint k)
      : codes(stage + index * Codes::kStride + (Slice == BK ? 0 : k % BK / 8 * F::kBits)) {
    if constexpr (!F::kHasScale) return;
    const uint span_k = k / Span * Span;
    const uint at = Scales::skew(size_t(part.w_row(index).scales), span_k) +
                    (k / F::kGroup - span_k / F::kGroup) * sizeof(Stored);
    load(buffer + index * Scales::kStride, at, scales);
    if (F::kHasBias) load(buffer + Scales::kBiasesAt + index * Scales::kStride, at, biases);
    if constexpr (Lifts) {
      uint all = 0;
      MOE_UNROLL
      for (const uint word : scales) all |= word;
      constexpr uint kTopBits = 0x80808080u >> 8 * (4 * kWords - kScaleBytes);
      has_large_scale = (all & kTopBits) != 0 && int(index) < part.rows_left();
    } else if constexpr (kSharesScales) {
      MOE_UNROLL
      for (uint& word : scales) {
        word = Decoder::prepare({word >> threadIdx.x % 4 * 8 & 0xFF}).x;
      }
    }
  }

  MOE_FUNC static void load(const uchar* w_row, uint at, uint (&words)[kWords]) {
    if constexpr (kIsAligned) {
      // Ragged weight rows of float32 scales are aligned only to a word.
      constexpr int kAtOnce = S::kRagged ? 1 : kWords;
      MOE_UNROLL
      for (int i = 0; i < kWords; i += kAtOnce)
        load_words<4 * kAtOnce>(w_row + at + 4 * i, words + i);
    } else {
      const uint* around = reinterpret_cast<const uint*>(w_row + (at & ~3u));
      MOE_UNROLL
      for (int i = 0; i < kWords; i++) words[i] = __funnelshift_r(around[i], around[i + 1], 8 * at);
    }
  }

  MOE_FUNC uint2 scale(int group) const {
    if constexpr (!F::kHasScale) {
      return {};
    } else if constexpr (Lifts) {
      const uint exponents = __byte_perm(scales[group / 4], 0, group % 4 < 2 ? 0x4140 : 0x4342);
      const uint two = exponents * 128 + 126 * 128 * 0x10001u;
      return {group % 2 == 0 ? Decoder::Math::low_twice(two) : Decoder::Math::high_twice(two)};
    } else if constexpr (kSharesScales) {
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

  // Decodes this lane's four pairs out of the slice's 32 weights from `k` on.
  MOE_FUNC void decode(int k, int part, uint (&weights)[2][4]) const {
    uint words[F::kBits];
    Decoder::load(codes + k / 8 * F::kBits, threadIdx.x % 4, words);
    uint2 own;
    MOE_UNROLL
    for (int eighth = 0; eighth < 4; eighth++) {
      if (8 * eighth % F::kGroup == 0) own = scale((k + 8 * eighth) / F::kGroup);
      uint& to = weights[eighth / 2][eighth % 2 * 2 + part];
      if constexpr (Lifts) {
        to = Decoder::decode_lifted(words, eighth, threadIdx.x % 4, own.x);
      } else {
        to = Decoder::decode(words, eighth, threadIdx.x % 4, own);
      }
    }
  }
};

}  // namespace moe
