// For experts with a few rows each: the matrix-vector loop, decoding each weight once for them all.
#pragma once

#include "metal/product/dots.h"
#include "metal/product/tile.h"

namespace moe {

template <int Rows, int Lines>
struct VectorEngine {
  static MOE_CONSTANT int kRows = Rows;
  static MOE_CONSTANT int kLines = Lines;
  static MOE_CONSTANT bool kTakesManyTiles = false;
  static MOE_CONSTANT int kThreads = Lines / kLinesPerSimd * kSimdSize;
  static MOE_CONSTANT int kStagedVectors = 1;

  template <typename P>
  MOE_FUNC static void run(const thread Tile<P>& tile, threadgroup uint4*, int simd, int lane) {
    run_rows<Rows>(tile, simd, lane);
  }

  // Multiplies the smallest power of two of rows that covers the tile's.
  template <int Count, typename P>
  MOE_FUNC static void run_rows(const thread Tile<P>& tile, int simd, int lane) {
    if constexpr (Count > 1) {
      if (tile.rows <= Count / 2) return run_rows<Count / 2>(tile, simd, lane);
    }
    using Lane = Dots<P, Count>;
    const int column = simd * (kLinesPerSimd / P::kSides) + Lane::first_column(lane);
    Lane dots;
    MOE_UNROLL
    for (int r = 0; r < Count; r++) dots.rows[r] = tile.x_row(min(r, tile.rows - 1));
    dots.run(tile.up, tile.gate, tile.first_column + column, 0, 1, lane);

    // All lanes along a line get its sums, so each can store a different row's.
    MOE_UNROLL
    for (int c = 0; c < Lane::kColumns; c++) {
      float own_up = 0.0f;
      float own_gate = 0.0f;
      MOE_UNROLL
      for (int r = 0; r < Count; r++) {
        const float up = sum_along_line(dots.up.sums[r][c]);
        const float gate = P::kGated ? sum_along_line(dots.gate.sums[r][c]) : 0.0f;
        own_up = r == lane % kLanesPerLine ? up : own_up;
        own_gate = r == lane % kLanesPerLine ? gate : own_gate;
      }
      tile.store(lane % kLanesPerLine, column + c, own_gate, own_up);
    }
  }

  static_assert(Rows <= kLanesPerLine, "each row needs a lane to store it");
};

}  // namespace moe
