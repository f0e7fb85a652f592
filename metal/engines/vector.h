// For experts with a few rows each: the matrix-vector loop, decoding each weight once for them all.
#pragma once

#include "metal/matmul/dots.h"
#include "metal/matmul/tile.h"

namespace moe {

template <int BM, int BN>
struct VectorEngine {
  static MOE_CONSTANT int kBM = BM;
  static MOE_CONSTANT int kBN = BN;
  static MOE_CONSTANT bool kTakesManyTiles = false;
  static MOE_CONSTANT int kThreads = BN / kRowsPerSimd * kSimdSize;
  static MOE_CONSTANT int kStagedVectors = 1;

  template <typename P>
  MOE_FUNC static void run(const thread Tile<P>& tile, threadgroup uint4*, int simd, int lane) {
    run_rows<BM>(tile, simd, lane);
  }

  // Multiplies the smallest power of two of rows that covers the tile's.
  template <int Count, typename P>
  MOE_FUNC static void run_rows(const thread Tile<P>& tile, int simd, int lane) {
    if constexpr (Count > 1) {
      if (tile.rows <= Count / 2) return run_rows<Count / 2>(tile, simd, lane);
    }
    using Lane = Dots<P, Count>;
    const int column = simd * (kRowsPerSimd / P::kProjections) + Lane::first_column(lane);
    Lane dots;
    MOE_UNROLL
    for (int r = 0; r < Count; r++) dots.rows[r] = tile.x_row(min(r, tile.rows - 1));
    dots.run(tile.up, tile.gate, tile.first_column + column, 0, 1, lane);

    // All lanes along a weight row get its sums, so each can store a different row's.
    MOE_UNROLL
    for (int c = 0; c < Lane::kColumns; c++) {
      float own_up = 0.0f;
      float own_gate = 0.0f;
      MOE_UNROLL
      for (int r = 0; r < Count; r++) {
        const float up = sum_along_row(dots.up.sums[r][c]);
        const float gate = P::kGated ? sum_along_row(dots.gate.sums[r][c]) : 0.0f;
        own_up = r == lane % kLanesPerRow ? up : own_up;
        own_gate = r == lane % kLanesPerRow ? gate : own_gate;
      }
      tile.store(lane % kLanesPerRow, column + c, own_gate, own_up);
    }
  }

  static_assert(BM <= kLanesPerRow, "each row needs a lane to store it");
};

}  // namespace moe
