// Hopper's usual consumer: transposed weights, decoded to x's 16-bit type.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/halves.h"
#include "cuda/wgmma.h"

namespace moe {

template <typename S>
struct DecodedConsumer {
  using X = typename S::X;
  template <typename P, int BK>
  using Weights = Halves<S, P, BK>;
  template <int BK>
  using Rows = RowStream<S, BK>;
  // Warpgroups that share each step of each 64 weight rows.
  static constexpr int kSplitK = S::kConsumers / (2 * S::kBN);
  static constexpr int kSumsPerThread = S::kBM / 2;
  static constexpr int kScratchBytes = (kSplitK - 1) * S::kBN * S::kBM * sizeof(float);

  template <int Count, typename P, typename Stages>
  MOE_FUNC static void consume(const Job<P>& job, TilePlace place, Stages& ring) {
    float sums[Count / 2] = {};
    multiply<Count>(job.tile(place), ring, sums);
    if (reduce_split_k<Count, Stages>(sums)) store<S, Count>(job, place, sums);
  }

  template <int Count, typename P, typename Stages>
  MOE_FUNC static void multiply(const Tile<P>& tile, Stages& ring, float (&sums)[Count / 2]) {
    constexpr int kBK = Stages::kBK;
    const uint index = hopper::thread_index() / 4 % (S::kBN / 2);
    const uint split = kSplitK == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / (2 * S::kBN), 0);
    constexpr int kSlice = kBK / kSplitK;
    constexpr float kLiftedGain = PairDecoder<X, typename P::Up>::kLiftedGain;
    constexpr bool kLifts =
        kLiftedGain != 0 && PairDecoder<X, typename P::Gate>::kLiftedGain == kLiftedGain;
    constexpr float kGain = kLifts ? kLiftedGain : 1;

    bool is_usual = true;
    hopper::pin(sums);
    __builtin_assume(tile.K > 0);
#pragma unroll 1
    for (int first_k = 0; first_k < tile.K; first_k += kBK) {
      ring.await_filled();
      hopper::publish_copies();
      const bool begins_span = ring.enter_step(first_k);
      if constexpr (kLifts) {
        if (begins_span) {
          is_usual = !hopper::any_in_warpgroup(
              !Stages::Weights::template can_lift<X>(tile, ring, index, first_k));
        }
      }
      // Odd cases get a short loop of their own, which keeps branches out of the usual one.
      const int begin = first_k + split * kSlice;
      const bool is_whole = !S::kRagged || begin + kSlice <= tile.K;
      if (is_whole && is_usual) {
        add_slice<Count, kSlice, kLifts>(tile, ring, index, begin, sums);
      } else {
        scale(sums, kGain);
#pragma unroll 1
        for (int k = begin; k < min(begin + kSlice, tile.K); k += 64) {
          add_slice<Count, 64, false>(tile, ring, index, k, sums);
        }
        scale(sums, 1 / kGain);
      }
      ring.release();
    }
    scale(sums, kGain);
  }

  template <int Count>
  MOE_FUNC static void scale(float (&sums)[Count], float factor) {
    hopper::pin(sums);
    MOE_UNROLL
    for (float& sum : sums) sum *= factor;
    hopper::pin(sums);
  }

  template <int Count, int Slice, bool Lifts, typename P, typename Stages>
  MOE_FUNC static void add_slice(const Tile<P>& tile, const Stages& ring, uint index, uint first_k,
                                 float (&sums)[Count / 2]) {
    static_assert(Slice % 64 == 0, "whole blocks of x");
    using W = typename Stages::Weights;
    const auto first = W::template first<PairDecoder<X, typename P::Gate>, Slice, Lifts>(
        tile, ring, index, first_k);
    const auto second = W::template second<PairDecoder<X, typename P::Up>, Slice, Lifts>(
        tile, ring, index, first_k);
    auto first_words = first.words(0);
    auto second_words = second.words(0);
    const ulong x = ring.rows_from(Slice == Stages::kBK ? 0 : first_k % Stages::kBK);

    // A short matmul does not hide a load, and leaves registers for the next one.
    constexpr bool kLoadsAhead = Count <= 32;
    // Two sets of registers: one is decoded while the matrix units read the other.
    uint decoded[2][2][4];
    MOE_UNROLL
    for (int k = 0; k < Slice; k += 32) {
      auto& own = decoded[k / 32 % 2];
      if (!kLoadsAhead && k != 0) first_words = first.words(k), second_words = second.words(k);
      first.decode(first_words, k, 0, own);
      second.decode(second_words, k, 1, own);
      if (kLoadsAhead && k + 32 < Slice) {
        first_words = first.words(k + 32), second_words = second.words(k + 32);
      }
      hopper::pin(own);
      hopper::begin_wgmma();
      hopper::multiply<X, Count>(sums, own[0], x + Stages::Rows::step_to(k));
      hopper::multiply<X, Count>(sums, own[1], x + Stages::Rows::step_to(k + 16));
      hopper::commit_wgmma();
      hopper::await_wgmma<1>();
    }
    // Other warpgroups keep the matrix units busy meanwhile.
    hopper::await_wgmma<0>();
  }

  // Adds the other splits' sums to the first's, in order. True for the threads that then hold them.
  template <int Count, typename Stages>
  MOE_FUNC static bool reduce_split_k(float (&sums)[Count / 2]) {
    if constexpr (kSplitK == 1) return true;
    constexpr int kPerSplit = 2 * S::kBN;
    float* shares = reinterpret_cast<float*>(Stages::memory() + S::kBytes - kScratchBytes) +
                    threadIdx.x % kPerSplit;
    const int split = threadIdx.x / kPerSplit;
    MOE_UNROLL
    for (int i = 0; i < Count / 2; i++) {
      if (split != 0) shares[((split - 1) * Count / 2 + i) * kPerSplit] = sums[i];
    }
    hopper::meet<S::kConsumers>();
    MOE_UNROLL
    for (int i = 0; i < (kSplitK - 1) * Count / 2; i++) {
      if (split == 0) sums[i % (Count / 2)] += shares[i * kPerSplit];
    }
    hopper::meet<S::kConsumers>();
    return split == 0;
  }
};

}  // namespace moe
