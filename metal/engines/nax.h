// The engine for the matrix units of the M5 and later, on MLX's 16 x 16 NAX tiles. As in MLX's own
// kernel, weights go through threadgroup memory and rows of x straight to registers.
#pragma once

// clang-format off
#include "mlx/backend/metal/kernels/utils.h"
#include "mlx/backend/metal/kernels/steel/gemm/nax.h"
// clang-format on

#include "metal/matmul/staging.h"

namespace moe {

// Four SIMD groups, two by two, which take alternate 16-row fragments.
template <typename X, int BM, int BN, int BK>
struct NaxEngine {
  static MOE_CONSTANT int kBM = BM;
  static MOE_CONSTANT int kBN = BN;
  static MOE_CONSTANT bool kTakesManyTiles = false;
  static MOE_CONSTANT int kThreads = 4 * kSimdSize;
  using Stage = Staging<X, BK, kThreads>;
  static MOE_CONSTANT int kStagedVectors = BN * Stage::kVectorsPerRow;

  static MOE_CONSTANT short kDown = BM / 32;
  static MOE_CONSTANT short kAcross = BN / 32;
  static MOE_CONSTANT short kDeep = 2;
  using Fragment = mlx::steel::BaseNAXFrag;
  using Strip = mlx::steel::NAXTile<float, 1, kAcross>;
  using Left = mlx::steel::NAXTile<X, 1, kDeep>;
  static_assert(kAcross % 2 == 0, "tile_matmad_nax overruns its operand with an odd count across");
  static_assert(BM % 32 == 0 && BK % (16 * kDeep) == 0, "the tile holds whole fragments");

  // A lane holds four adjacent elements from each of two rows of a fragment.
  template <typename P>
  MOE_FUNC static void load_x(thread Left& left, const thread Tile<P>& tile, int row, int k) {
    MOE_UNROLL
    for (short r = 0; r < Fragment::kElemRows; r++) {
      const int own_row = row + r * Fragment::kElemRowsJump;
      MOE_UNROLL
      for (short d = 0; d < kDeep; d++) {
        vec<X, 4> four = vec<X, 4>(static_cast<X>(0.0f));
        if (own_row < tile.rows && k + 16 * d < tile.K) {
          four = *reinterpret_cast<const device vec<X, 4>*>(tile.x_row(own_row) + k + 16 * d);
        }
        MOE_UNROLL
        for (short c = 0; c < 4; c++) left.frag_at(0, d)[4 * r + c] = four[c];
      }
    }
  }

  template <typename P>
  MOE_FUNC static void run(const thread Tile<P>& tile, threadgroup uint4* staged, int simd,
                           int lane) {
    // As in MLX's kernel, a thread decodes 32 codes for each scale, where formats and tile allow.
    constexpr bool kIsLong = P::kTranspose && BN * BK >= kThreads * P::kPack;
    constexpr int kPack = kIsLong ? P::kPack : kShortPack;
    const short2 coordinates = Fragment::get_coord();
    const int first_row = simd / 2 * 16;
    const int first_n = simd % 2 * (BN / 2);
    const threadgroup X* weights =
        reinterpret_cast<const threadgroup X*>(staged) + first_n * Stage::kStride;

    Strip strips[kDown];
    MOE_UNROLL
    for (short i = 0; i < kDown; i++) strips[i].clear();

    for (int first_k = 0; first_k < tile.K; first_k += BK) {
      Stage::template weights<BN, kPack>(tile, first_k, staged, simd * kSimdSize + lane);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      const int depth = first_row < tile.rows ? min(int(BK), tile.K - first_k) : 0;
      for (int k = 0; k < depth; k += 16 * kDeep) {
        mlx::steel::NAXTile<X, kAcross, kDeep> right;
        right.template load<X, Stage::kStride, 1>(weights + k);
        MOE_UNROLL
        for (short i = 0; i < kDown; i++) {
          const int row = first_row + 32 * i;
          if (row >= tile.rows) continue;
          Left left;
          load_x(left, tile, row + coordinates.y, first_k + k + coordinates.x);
          mlx::steel::tile_matmad_nax(strips[i], left, metal::bool_constant<false>{}, right,
                                      metal::bool_constant<true>{});
        }
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    MOE_UNROLL
    for (short i = 0; i < kDown; i++) {
      MOE_UNROLL
      for (short j = 0; j < kAcross; j++) {
        MOE_UNROLL
        for (short e = 0; e < Fragment::kElemsPerFrag; e += 2) {
          const short2 at = Fragment::get_coord(e);
          tile.store_pair(first_row + 32 * i + at.y, first_n + 16 * j + at.x,
                          strips[i].frag_at(0, j)[e], strips[i].frag_at(0, j)[e + 1]);
        }
      }
    }
  }
};

}  // namespace moe
