// A consumer lane's view of one weight row in shared memory. Four lanes share each weight row.
#pragma once

#include "cuda/pairs.h"
#include "cuda/streams.h"

namespace moe {

// It reads `Slice` weights of a step that is `BK` deep.
template <typename S, typename Decoder, typename F, int BK, int Span, int Slice, bool Lifts>
struct RowReader {
  using Codes = CodeStream<S, F, BK>;
  using Scales = ScaleStream<S, F, Span>;
  using Stored = typename F::Stored;
  static constexpr int kScaleBytes = ceil_div(Slice, F::kGroup) * sizeof(Stored);
  static constexpr int kWords = ceil_div(kScaleBytes, 4);
  static constexpr bool kIsAligned = sizeof(Stored) == 4 || (!S::kRagged && kScaleBytes % 4 == 0);
  // Widening a one-byte scale takes a while, so the four lanes share that work.
  static constexpr bool kSharesScales =
      F::kHasScale && sizeof(Stored) == 1 && kScaleBytes > 1 && !Lifts;

  const uchar* codes;
  uint scales[kWords];
  uint biases[kWords];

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
    if constexpr (kSharesScales) {
      MOE_UNROLL
      for (uint& word : scales) {
        word = Decoder::prepare({word >> threadIdx.x % 4 * 8 & 0xFF}).x;
      }
    }
  }

  // For the whole span from `span_k` on. The four lanes take its scales in turn.
  template <int Step>
  MOE_FUNC static bool can_lift(WeightHalf<F, Step> part, uint index, const uchar* buffer,
                                uint span_k) {
    const auto* own = reinterpret_cast<const Stored*>(
        buffer + index * Scales::kStride + Scales::skew(size_t(part.w_row(index).scales), span_k));
    const uint groups = (part.matrix.length - span_k) / F::kGroup;
    bool can = true;
    MOE_UNROLL
    for (uint first = 0; first < Span / F::kGroup; first += 4) {
      const uint group = first + threadIdx.x % 4;
      can &= Decoder::can_lift(load_bits(own + group)) || group >= min(groups, Span / F::kGroup);
    }
    return can || int(index) >= part.rows_left();
  }

  MOE_FUNC static void load(const uchar* w_row, uint at, uint (&words)[kWords]) {
    if constexpr (kScaleBytes == sizeof(Stored)) {
      words[0] = load_bits(reinterpret_cast<const Stored*>(w_row + at));
    } else if constexpr (kIsAligned) {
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
      return Decoder::lift(scales, biases, group);
    } else if constexpr (kScaleBytes == sizeof(Stored)) {
      return Decoder::prepare({scales[0], F::kHasBias ? biases[0] : 0});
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

  struct Words {
    uint all[F::kBits];
  };

  // The slice's 32 weights from `k` on.
  MOE_FUNC Words words(int k) const {
    Words loaded;
    Decoder::load(codes + k / 8 * F::kBits, threadIdx.x % 4, loaded.all);
    return loaded;
  }

  template <typename Two>
  MOE_FUNC void decode(int k, int part, Two (&weights)[2][4]) const {
    decode(words(k), k, part, weights);
  }

  // Decodes this lane's four pairs out of them.
  template <typename Two>
  MOE_FUNC void decode(const Words& loaded, int k, int part, Two (&weights)[2][4]) const {
    const uint* words = loaded.all;
    uint2 own;
    MOE_UNROLL
    for (int eighth = 0; eighth < 4; eighth++) {
      if (8 * eighth % F::kGroup == 0) own = scale((k + 8 * eighth) / F::kGroup);
      Two& to = weights[eighth / 2][eighth % 2 * 2 + part];
      if constexpr (Lifts) {
        to = Decoder::decode_lifted(words, eighth, threadIdx.x % 4, own);
      } else {
        to = Decoder::decode(words, eighth, threadIdx.x % 4, own);
      }
    }
  }
};

}  // namespace moe
