// The loop for Ampere and later, and for what the Hopper loop does not take: the shared
// staged loop, around mma.sync.
#pragma once

#include "cuda/fragments.h"
#include "metal/loops/staged.h"

namespace moe {

// Four warps side by side, each with all rows and a quarter of the weight rows.
// float32 keeps all its bits unless `Tf32`.
template <int BM, int BN, bool Tf32>
struct MmaSums {
  static constexpr int kFragmentRows = 16;
  static constexpr int kDown = BM / 16;
  static constexpr int kAcross = BN / 32;

  float sums[kDown][kAcross][4];
  int first_n;
  int lane;

  MOE_FUNC void start(int simd, int own_lane) {
    first_n = simd * (BN / 4);
    lane = own_lane;
    memset(sums, 0, sizeof(sums));
  }

  // The quarters of a block of 16 rows by 32 bytes: top left, bottom left, top right, bottom right.
  template <int Stride, typename X>
  MOE_FUNC void load_block(const X* block, uint (&to)[4]) const {
    load_fragment(
        __cvta_generic_to_shared(block + lane % 16 * Stride + lane / 16 * (16 / sizeof(X))), to);
    if constexpr (is_same_v<X, float>) {
      MOE_UNROLL
      for (uint& word : to) word = to_tf32(float_from_bits(word));
    }
  }

  template <int BK, int Stride, typename X>
  MOE_FUNC void add(const X* x, const X* weights, int rows) {
    if constexpr (is_same_v<X, float> && !Tf32) return add_exactly<BK, Stride>(x, weights, rows);
    MOE_UNROLL
    for (int k = 0; k < BK; k += 32 / sizeof(X)) {
      uint right[kAcross / 2][4];
      MOE_UNROLL
      for (int j = 0; j < kAcross / 2; j++) {
        load_block<Stride>(weights + (first_n + 16 * j) * Stride + k, right[j]);
      }
      MOE_UNROLL
      for (int i = 0; i < kDown; i++) {
        if (16 * i >= rows) continue;
        uint left[4];
        load_block<Stride>(x + 16 * i * Stride + k, left);
        MOE_UNROLL
        for (int j = 0; j < kAcross; j++) {
          multiply_fragments<X>(sums[i][j], left, right[j / 2][j % 2], right[j / 2][j % 2 + 2]);
        }
      }
    }
  }

  template <int BK, int Stride>
  MOE_FUNC void add_exactly(const float* x, const float* weights, int rows) {
    x += lane / 4 * Stride;
    weights += (first_n + lane % 4 * 2) * Stride;
#pragma unroll 2
    for (int k = 0; k < BK; k += 4) {
      MOE_UNROLL
      for (int r = 0; r < 2 * kDown; r++) {
        if (8 * r >= rows) continue;
        const float4 a = *reinterpret_cast<const float4*>(x + 8 * r * Stride + k);
        MOE_UNROLL
        for (int l = 0; l < 2 * kAcross; l++) {
          const float4 b =
              *reinterpret_cast<const float4*>(weights + (l / 2 * 8 + l % 2) * Stride + k);
          sums[r / 2][l / 2][r % 2 * 2 + l % 2] += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
        }
      }
    }
  }

  template <typename P>
  MOE_FUNC void store(const Tile<P>& tile) {
    ColumnPair pairs[kAcross];
    MOE_UNROLL
    for (int j = 0; j < kAcross; j++) pairs[j] = tile.column_pair(first_n + 8 * j + lane % 4 * 2);
    MOE_UNROLL
    for (int r = 0; r < 2 * kDown; r++) {
      const OutRow<P> row = tile.out_row(8 * r + lane / 4);
      MOE_UNROLL
      for (int j = 0; j < kAcross; j++) {
        const float* two = sums[r / 2][j] + r % 2 * 2;
        tile.store(row, pairs[j], two[0], two[1]);
      }
    }
  }
};

template <typename X, int BM, int BN, int BK, bool Tf32>
using MmaLoop = StagedLoop<X, BM, BN, BK, MmaSums<BM, BN, Tf32>>;

}  // namespace moe
