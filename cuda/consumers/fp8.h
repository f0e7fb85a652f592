// Hopper's consumer for FP8 codes on both sides, whose scales are all the epilogue's.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/halves.h"
#include "cuda/wgmma.h"

namespace moe {

template <typename S>
struct Fp8Consumer {
  template <typename P, int BK>
  using Weights = Halves<S, P, BK>;
  template <int BK>
  using Rows = RowStream<S, BK>;
  // With FP8 the matrix units keep only 14 bits of a sum. So each step's sums move to float32, this
  // many rows at a time.
  static constexpr int kChunk = 48;
  static constexpr int kSumsPerThread = (S::kBM + kChunk) / 2;
  static constexpr int kScratchBytes = 0;

  template <int Count, typename P, typename Stages>
  MOE_FUNC static void consume(const Job<P>& job, TilePlace place, Stages& ring) {
    using Codes = typename Stages::Weights::FirstCodes;
    constexpr int kBK = Stages::kBK;
    const uint lane = hopper::thread_index() % kSimdSize;
    const uint own = (hopper::thread_index() / kSimdSize * 8 + lane % 8) * Codes::kStride +
                     lane / 8 % 2 * Codes::kBytes + lane / 16 * 16;
    float sums[Count / 2] = {}, chunk[kChunk / 2] = {};
    hopper::pin(chunk);
#pragma unroll 1
    for (int first_k = 0; first_k < job.p.K; first_k += kBK) {
      ring.await_filled();
      hopper::publish_copies();
      uint codes[kBK / 32][4];
      MOE_UNROLL
      for (int k = 0; k < kBK; k += 32) {
        load_fragment(hopper::shared_address(ring.codes()) + own + k, codes[k / 32]);
      }
      add_from<0, Count, Stages>(codes, ring.rows_from(0), sums, chunk, place.rows < 0);
      ring.release();
    }
    store<S, Count>(job, place, sums);
  }

  // If the compiler knew that no chunk adds to the last, it would overlap them, and spill.
  template <int First, int Count, typename Stages>
  MOE_FUNC static void add_from(const uint (&codes)[Stages::kBK / 32][4], ulong x,
                                float (&sums)[Count / 2], float (&chunk)[kChunk / 2], bool never) {
    constexpr int kRows = Count - First < kChunk ? Count - First : kChunk;
    auto& partial = reinterpret_cast<float (&)[kRows / 2]>(chunk);
    hopper::begin_wgmma();
    MOE_UNROLL
    for (int k = 0; k < Stages::kBK; k += 32) {
      hopper::multiply<E4M3, kRows>(
          partial, codes[k / 32], x + First * 128 / 16 + Stages::Rows::step_to(k), k != 0 || never);
    }
    hopper::commit_wgmma();
    hopper::await_wgmma<0>();
    hopper::pin(partial);
    MOE_UNROLL
    for (int i = 0; i < kRows / 2; i++) sums[First / 2 + i] += partial[i];
    hopper::pin(sums);
    if constexpr (First + kRows < Count)
      add_from<First + kRows, Count, Stages>(codes, x, sums, chunk, never);
  }
};

}  // namespace moe
