// The engine for every Apple GPU, on MLX's 8 x 8 SIMD-group matrix tiles.
#pragma once

// clang-format off
#include "mlx/backend/metal/kernels/utils.h"
#include "mlx/backend/metal/kernels/steel/gemm/mma.h"
// clang-format on

#include "metal/engines/staged.h"

namespace moe {

// Four SIMD groups, two by two. They take alternate 8-row fragments, so that a tile with few rows
// spares both the same number of multiplications.
template <int BM, int BN>
struct SimdgroupSums {
  static MOE_CONSTANT int kFragmentRows = 8;
  static MOE_CONSTANT int kDown = BM / 16;
  static MOE_CONSTANT int kAcross = BN / 16;
  using Strip = mlx::steel::MMATile<float, 1, kAcross>;
  static_assert(BM % 16 == 0 && BN % 16 == 0, "each SIMD group takes whole fragments");

  Strip strips[kDown];
  int first_row;
  int first_n;
  int lane_row;
  int lane_column;

  MOE_FUNC void start(int simd, int lane) thread {
    const short2 coordinates = mlx::steel::BaseMMAFrag<float, 8, 8>::get_coord(ushort(lane));
    first_row = simd / 2 * 8;
    first_n = simd % 2 * (BN / 2);
    lane_row = coordinates.y;
    lane_column = coordinates.x;
    MOE_UNROLL
    for (int i = 0; i < kDown; i++) strips[i].clear();
  }

  template <int BK, int Stride, typename X>
  MOE_FUNC void add(const threadgroup X* x, const threadgroup X* weights, int rows) thread {
    if (first_row >= rows) return;
    x += (first_row + lane_row) * Stride + lane_column;
    weights += (first_n + lane_column) * Stride + lane_row;
    MOE_UNROLL
    for (int k = 0; k < BK; k += 8) {
      Strip right;
      right.template load<X, 1, 1, 1, Stride>(weights + k);
      MOE_UNROLL
      for (int i = 0; i < kDown; i++) {
        if (first_row + 16 * i >= rows) continue;
        mlx::steel::MMATile<float, 1, 1> left;
        left.template load<X, 1, 1, Stride, 1>(x + 16 * i * Stride + k);
        mlx::steel::tile_matmad(strips[i], left, right, strips[i]);
      }
    }
  }

  template <typename P>
  MOE_FUNC void store(const thread Tile<P>& tile) thread {
    MOE_UNROLL
    for (int i = 0; i < kDown; i++) {
      MOE_UNROLL
      for (short j = 0; j < kAcross; j++) {
        const float2 two = strips[i].frag_at(0, j);
        tile.store_pair(first_row + 16 * i + lane_row, first_n + 8 * j + lane_column, two[0],
                        two[1]);
      }
    }
  }
};

template <typename X, int BM, int BN, int BK>
using SimdgroupEngine = StagedEngine<X, BM, BN, BK, SimdgroupSums<BM, BN>>;

}  // namespace moe
