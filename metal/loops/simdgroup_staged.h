// A tuner's other choice on every Apple GPU. Both operands are staged as float32,
// since the M1 and M2 have to emulate bfloat16.
#pragma once

#include "metal/loops/staged.h"
#include "metal/matmul/fragment.h"

namespace moe {

// Four SIMD groups, two by two. They take alternate 8-row fragments, so that a tile with few rows
// spares both the same number of multiplications.
template <int BM, int BN>
struct SimdgroupSums {
  static MOE_CONSTANT int kFragmentRows = 8;
  static MOE_CONSTANT int kDown = BM / 16;
  static MOE_CONSTANT int kAcross = BN / 16;
  static_assert(BM % 16 == 0 && BN % 16 == 0, "each SIMD group takes whole fragments");

  float2 sums[kDown][kAcross];
  int first_row;
  int first_n;
  int lane;

  MOE_FUNC void start(int simd, int own_lane) thread {
    first_row = simd / 2 * 8;
    first_n = simd % 2 * (BN / 2);
    lane = own_lane;
    MOE_UNROLL
    for (int i = 0; i < kDown * kAcross; i++) sums[i / kAcross][i % kAcross] = float2(0.0f);
  }

  template <int BK, int Stride>
  MOE_FUNC void add(const threadgroup float* x, const threadgroup float* weights, int rows) thread {
    if (first_row >= rows) return;
    x += (first_row + fragment_row(lane)) * Stride + fragment_column(lane);
    weights += (first_n + fragment_column(lane)) * Stride + fragment_row(lane);
    MOE_UNROLL
    for (int k = 0; k < BK; k += 8) {
      float2 right[kAcross];
      MOE_UNROLL
      for (int j = 0; j < kAcross; j++) {
        right[j] = float2{weights[8 * j * Stride + k], weights[(8 * j + 1) * Stride + k]};
      }
      MOE_UNROLL
      for (int i = 0; i < kDown; i++) {
        if (first_row + 16 * i >= rows) continue;
        const float2 left = *reinterpret_cast<const threadgroup float2*>(x + 16 * i * Stride + k);
        MOE_UNROLL
        for (int j = 0; j < kAcross; j++) multiply_add(sums[i][j], left, right[j]);
      }
    }
  }

  template <typename P>
  MOE_FUNC void store(const thread Tile<P>& tile) thread {
    OutRow<P> rows[kDown];
    MOE_UNROLL
    for (int i = 0; i < kDown; i++) rows[i] = tile.out_row(first_row + 16 * i + fragment_row(lane));
    MOE_UNROLL
    for (int j = 0; j < kAcross; j++) {
      const ColumnPair pair = tile.column_pair(first_n + 8 * j + fragment_column(lane));
      MOE_UNROLL
      for (int i = 0; i < kDown; i++) tile.store(rows[i], pair, sums[i][j].x, sums[i][j].y);
    }
  }
};

template <int BM, int BN, int BK>
using SimdgroupStagedLoop = StagedLoop<float, BM, BN, BK, SimdgroupSums<BM, BN>>;

}  // namespace moe
