// The K loop of engines that multiply both operands out of threadgroup memory. `Sums` is a SIMD
// group's share of the tile, and the only part that names a matrix instruction.
#pragma once

#include "metal/matmul/staging.h"

namespace moe {

template <typename X, int BM, int BN, int BK, typename Sums>
struct StagedEngine {
  static MOE_CONSTANT int kBM = BM;
  static MOE_CONSTANT int kBN = BN;
  static MOE_CONSTANT bool kTakesManyTiles = false;
  static MOE_CONSTANT int kThreads = 4 * kSimdSize;
  using Stage = Staging<X, BK, kThreads>;
  static MOE_CONSTANT int kStagedVectors = (BM + BN) * Stage::kVectorsPerRow;

  template <typename P>
  MOE_FUNC static void run(const thread Tile<P>& tile, threadgroup uint4* staged, int simd,
                           int lane) {
    threadgroup uint4* staged_weights = staged + BM * Stage::kVectorsPerRow;
    const int thread_index = simd * kSimdSize + lane;
    const int rows = ceil_div(tile.rows, Sums::kFragmentRows) * Sums::kFragmentRows;

    Sums sums;
    sums.start(simd, lane);
    for (int k = 0; k < tile.K; k += BK) {
      Stage::rows_of_x(tile, rows, k, staged, thread_index);
      Stage::template weights<BN, kShortPack>(tile, k, staged_weights, thread_index);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      sums.template add<BK, Stage::kStride>(reinterpret_cast<const threadgroup X*>(staged),
                                            reinterpret_cast<const threadgroup X*>(staged_weights),
                                            rows);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    sums.store(tile);
  }
};

}  // namespace moe
