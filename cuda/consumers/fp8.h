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
  static constexpr int kSumsPerThread = S::kBM;
  static constexpr int kScratchBytes = 0;
  // With FP8 the matrix units keep only 14 bits of a sum, so it moves to float32 this often.
  static constexpr int kRun = 256;

  template <int Count, typename P, typename Stages>
  MOE_FUNC static void consume(const Job<P>& job, TilePlace place, Stages& ring) {
    using Codes = typename Stages::Weights::FirstCodes;
    constexpr int kBK = Stages::kBK;
    const uint lane = hopper::thread_index() % kSimdSize;
    const uint own = (hopper::thread_index() / kSimdSize * 8 + lane % 8) * Codes::kStride +
                     lane / 8 % 2 * Codes::kBytes + lane / 16 * 16;
    float sums[Count / 2] = {}, partial[Count / 2] = {};
    hopper::pin(partial);
#pragma unroll 1
    for (int run = 0; run < job.p.K; run += kRun) {
#pragma unroll 1
      for (int first_k = run; first_k < min(run + kRun, job.p.K); first_k += kBK) {
        ring.await_filled();
        hopper::publish_copies();
        uint codes[kBK / 32][4];
        MOE_UNROLL
        for (int k = 0; k < kBK; k += 32) {
          load_fragment(hopper::shared_address(ring.codes()) + own + k, codes[k / 32]);
        }
        hopper::begin_wgmma();
        MOE_UNROLL
        for (int k = 0; k < kBK; k += 32) {
          hopper::multiply<E4M3, Count>(partial, codes[k / 32],
                                        ring.rows_from(0) + Stages::Rows::step_to(k),
                                        k != 0 || first_k != run);
        }
        hopper::commit_wgmma();
        hopper::await_wgmma<0>();
        ring.release();
      }
      hopper::pin(partial);
      MOE_UNROLL
      for (int i = 0; i < Count / 2; i++) sums[i] += partial[i];
    }
    store<S, Count>(job, place, sums);
  }
};

}  // namespace moe
