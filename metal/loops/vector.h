// For experts with a few rows each: the GEMV's loop, decoding each weight once for them all.
#pragma once

#include "metal/matmul/dots.h"
#include "metal/matmul/tile.h"

namespace moe {

template <int BM, int BN>
struct VectorLoop {
  static MOE_CONSTANT int kBM = BM;
  static MOE_CONSTANT int kBN = BN;
  static MOE_CONSTANT int kRowStep = BM;
  static MOE_CONSTANT bool kIsPersistent = false;
  static MOE_CONSTANT int kThreads = BN / kRowsPerSimd * kSimdSize;
  static MOE_CONSTANT int kStagedVectors = 1;
  static_assert(BM <= kLanesPerRow, "each row needs a lane to store it");

  template <typename P>
  MOE_FUNC static void run(const thread Tile<P>& tile, threadgroup uint4*, int simd, int lane) {
    run_rows<BM>(tile, simd, lane);
  }

  // Multiplies the smallest power of two of rows that covers the tile's.
  template <int M, typename P>
  MOE_FUNC static void run_rows(const thread Tile<P>& tile, int simd, int lane) {
    if constexpr (M > 1) {
      if (tile.rows <= M / 2) return run_rows<M / 2>(tile, simd, lane);
    }
    using Lane = Dots<P, M>;
    const int column = simd * (kRowsPerSimd / P::kProjections) + Lane::first_column(lane);
    const Matrix own = P::either(tile.up, tile.gate, Lane::takes_gate(lane));
    Lane dots;
    MOE_UNROLL
    for (int m = 0; m < M; m++) dots.rows[m] = tile.x_row(m);
    dots.run(own, tile.first_column + column, 0, 1, lane);

    // All lanes along a weight row get its sums, so each can store a different row's.
    const int own_row = lane % kLanesPerRow;
    OutRow<P> row = tile.out_row(min(own_row, M - 1));
    row.is_inside = own_row < tile.rows && !Lane::takes_gate(lane);
    MOE_UNROLL
    for (int r = 0; r < kRowsPerLane; r++) {
      float sum = 0.0f;
      MOE_UNROLL
      for (int m = 0; m < M; m++) {
        const float whole = sum_along_row(dots.sums[m][r]);
        sum = m == own_row ? whole : sum;
      }
      const float value = tile.finish(own, column + r).of(sum);
      tile.store(row, column + r, P::kGated ? simd_shuffle_xor(value, kSimdSize / 2) : 0.0f, value);
    }
  }
};

}  // namespace moe
