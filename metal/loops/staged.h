// The K loop that multiplies both operands out of threadgroup memory, where they have the type T.
// `Sums` is a SIMD group's share of the tile, and the only part that names a matrix instruction.
#pragma once

#include "metal/matmul/staging.h"

namespace moe {

template <typename T, int BM, int BN, int BK, typename Sums>
struct StagedLoop {
  static MOE_CONSTANT int kBM = BM;
  static MOE_CONSTANT int kBN = BN;
  static MOE_CONSTANT int kRowStep = 16;
  static MOE_CONSTANT bool kIsPersistent = false;
  static MOE_CONSTANT int kThreads = 4 * kSimdSize;
  static MOE_CONSTANT int kStagedVectors = (BM + BN) * Stage<T, BK>::kVectorsPerRow;

  template <typename P>
  MOE_FUNC static void run(const thread Tile<P>& tile, threadgroup uint4* staged, int simd,
                           int lane) {
    threadgroup uint4* staged_weights = staged + BM * Stage<T, BK>::kVectorsPerRow;
    const int rows = ceil_div(tile.rows, Sums::kFragmentRows) * Sums::kFragmentRows;
    RowStager<P, T, BM, BK, kThreads> x;
    WeightStager<P, T, BN, BK, kThreads> weights;
    Sums sums;
    x.start(tile, simd * kSimdSize + lane);
    weights.start(tile, simd * kSimdSize + lane);
    sums.start(simd, lane);
    for (int k = 0; k < tile.K; k += BK) {
      if (k + BK <= tile.K) {
        x.template step<false>(rows, BK, staged);
        weights.template step<false>(tile, k, staged_weights);
      } else {
        x.template step<true>(rows, tile.K - k, staged);
        weights.template step<true>(tile, k, staged_weights);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      sums.template add<BK, Stage<T, BK>::kStride>(
          reinterpret_cast<const threadgroup T*>(staged),
          reinterpret_cast<const threadgroup T*>(staged_weights), rows);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    sums.store(tile);
  }
};

}  // namespace moe
