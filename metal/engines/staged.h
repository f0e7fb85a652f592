// The K loop of engines that multiply both operands out of threadgroup memory. `Sums` is a SIMD
// group's share of the tile, and the only part that names a matrix instruction.
#pragma once

#include "metal/product/staging.h"

namespace moe {

template <typename X, int Rows, int Lines, int Depth, typename Sums>
struct StagedEngine {
  static MOE_CONSTANT int kRows = Rows;
  static MOE_CONSTANT int kLines = Lines;
  static MOE_CONSTANT bool kTakesManyTiles = false;
  static MOE_CONSTANT int kThreads = 4 * kSimdSize;
  using Stage = Staging<X, Depth, kThreads>;
  static MOE_CONSTANT int kStagedVectors = (Rows + Lines) * Stage::kVectorsPerLine;

  template <typename P>
  MOE_FUNC static void run(const thread Tile<P>& tile, threadgroup uint4* staged, int simd,
                           int lane) {
    threadgroup uint4* staged_weights = staged + Rows * Stage::kVectorsPerLine;
    const int thread_index = simd * kSimdSize + lane;
    const int rows = ceil_div(tile.rows, Sums::kFragmentRows) * Sums::kFragmentRows;

    Sums sums;
    sums.start(simd, lane);
    for (int k = 0; k < tile.inner; k += Depth) {
      Stage::rows_of_x(tile, rows, k, staged, thread_index);
      Stage::template weights<Lines, kShortRun>(tile, k, staged_weights, thread_index);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      sums.template add<Depth, Stage::kStride>(
          reinterpret_cast<const threadgroup X*>(staged),
          reinterpret_cast<const threadgroup X*>(staged_weights), rows);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    sums.store(tile);
  }
};

}  // namespace moe
