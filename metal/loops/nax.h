// The loop for the matrix units of the M5 and later, on MLX's 16 x 16 NAX fragments. Weights go
// through threadgroup memory, and rows of x straight to registers.
//
// The order along K is free, as long as both operands keep to it. So a lane loads eight adjacent
// elements at once, and gives four to each of two instructions.
#pragma once

// clang-format off
#include "mlx/backend/metal/kernels/utils.h"
#include "mlx/backend/metal/kernels/steel/gemm/nax.h"
// clang-format on

#include "metal/matmul/staging.h"

namespace moe {

// Four SIMD groups, two by two, which take alternate 16-row fragments.
template <typename X, int BM, int BN, int BK>
struct NaxLoop {
  static MOE_CONSTANT int kBM = BM;
  static MOE_CONSTANT int kBN = BN;
  static MOE_CONSTANT int kRowStep = 32;
  static MOE_CONSTANT bool kIsPersistent = false;
  static MOE_CONSTANT int kThreads = 4 * kSimdSize;
  static MOE_CONSTANT int kStride = Stage<X, BK>::kStride;
  static MOE_CONSTANT int kStagedVectors = BN * Stage<X, BK>::kVectorsPerRow;

  static MOE_CONSTANT short kDown = BM / 32;
  static MOE_CONSTANT short kAcross = BN / 32;
  // Elements of K that a lane's loads span.
  static MOE_CONSTANT int kSpan = 32;
  using Fragment = mlx::steel::BaseNAXFrag;
  using Strip = mlx::steel::NAXTile<float, 1, kAcross>;
  static_assert(kAcross % 2 == 0, "tile_matmad_nax overruns its operand with an odd count across");
  static_assert(BM % 32 == 0 && BK % kSpan == 0, "the tile holds whole fragments");

  // A lane's sums, and where it reads: two rows of each fragment, eight apart.
  struct Lane {
    Strip strips[kDown];
    const device X* x[kDown][2];
    const threadgroup X* weights;
  };

  template <short Count>
  MOE_FUNC static void place(thread mlx::steel::NAXTile<X, Count, 2>& to, short index, short row,
                             const thread vec<X, 4>* eight) {
    MOE_UNROLL
    for (short i = 0; i < 8; i++) to.frag_at(index, i / 4)[4 * row + i % 4] = eight[i / 4][i % 4];
  }

  // Adds one span for the first `Height` fragments. `k` counts from the step's start.
  template <short Height>
  MOE_FUNC static void add_span(thread Lane& own, int first_k, int k, bool has_x = true) {
    mlx::steel::NAXTile<X, kAcross, 2> right;
    MOE_UNROLL
    for (short i = 0; i < 2 * kAcross; i++) {
      const auto from =
          reinterpret_cast<const threadgroup vec<X, 4>*>(own.weights + 8 * i * kStride + k);
      const vec<X, 4> eight[2] = {from[0], from[1]};
      place<kAcross>(right, i / 2, i % 2, eight);
    }
    MOE_UNROLL
    for (short m = 0; m < Height; m++) {
      mlx::steel::NAXTile<X, 1, 2> left;
      MOE_UNROLL
      for (short row = 0; row < 2; row++) {
        const auto from =
            reinterpret_cast<const device vec<X, 4>*>(own.x[m][row] + uint(first_k + k));
        const vec<X, 4> zeros = vec<X, 4>(static_cast<X>(0.0f));
        const vec<X, 4> eight[2] = {has_x ? from[0] : zeros, has_x ? from[1] : zeros};
        place<1>(left, 0, row, eight);
      }
      mlx::steel::tile_matmad_nax(own.strips[m], left, metal::bool_constant<false>{}, right,
                                  metal::bool_constant<true>{});
    }
  }

  // Adds a step's whole spans, with the loop for the SIMD group's count of fragments.
  template <short Height>
  MOE_FUNC static void add_spans(thread Lane& own, int height, int first_k, int depth) {
    if constexpr (Height > 0) {
      if (height < Height) return add_spans<Height - 1>(own, height, first_k, depth);
      for (int k = 0; k + kSpan <= depth; k += kSpan) add_span<Height>(own, first_k, k);
    }
  }

  template <typename P>
  MOE_FUNC static void run(const thread Tile<P>& tile, threadgroup uint4* staged, int simd,
                           int lane) {
    const short2 at = Fragment::get_coord();
    const int first_row = simd / 2 * 16;
    const int first_n = simd % 2 * (BN / 2);
    const int own_k = 2 * at.x;
    const int height = (tile.rows - first_row + 31) / 32;

    Lane own;
    own.weights =
        reinterpret_cast<const threadgroup X*>(staged) + (first_n + at.y) * kStride + own_k;
    MOE_UNROLL
    for (short m = 0; m < kDown; m++) {
      own.strips[m].clear();
      own.x[m][0] = tile.x_row(first_row + 32 * m + at.y) + own_k;
      own.x[m][1] = tile.x_row(first_row + 32 * m + at.y + 8) + own_k;
    }
    WeightStager<P, X, BN, BK, kThreads> weights;
    weights.start(tile, simd * kSimdSize + lane);

    for (int first_k = 0; first_k < tile.K; first_k += BK) {
      const int depth = min(int(BK), tile.K - first_k);
      if (depth == BK) {
        weights.template step<false>(tile, first_k, staged);
      } else {
        weights.template step<true>(tile, first_k, staged);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      add_spans<kDown>(own, height, first_k, depth);
      // Hardly any model has a short last span, so it gets one loop for all heights.
      if constexpr (P::kLeastK % kSpan != 0) {
        const int k = depth / kSpan * kSpan;
        if (k < depth) add_span<kDown>(own, first_k, k, k + own_k < depth);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    // A lane holds four adjacent sums from each of its rows.
    ColumnPair pairs[2 * kAcross];
    MOE_UNROLL
    for (short j = 0; j < 2 * kAcross; j++) {
      pairs[j] = tile.column_pair(first_n + j / 2 * 16 + at.x + j % 2 * 2);
    }
    MOE_UNROLL
    for (short i = 0; i < 2 * kDown; i++) {
      const OutRow<P> row = tile.out_row(first_row + i / 2 * 32 + at.y + i % 2 * 8);
      MOE_UNROLL
      for (short j = 0; j < 2 * kAcross; j++) {
        const auto sums = own.strips[i / 2].frag_at(0, j / 2);
        const short e = i % 2 * 4 + j % 2 * 2;
        tile.store(row, pairs[j], sums[e], sums[e + 1]);
      }
    }
  }
};

}  // namespace moe
