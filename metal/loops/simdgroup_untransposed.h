// The loop for every Apple GPU when weight rows run along the columns, as in a backward pass. Both
// operands go straight from device memory to the matrix registers, so no SIMD group waits.
//
// The orders along K and N are free. So a lane takes eight adjacent elements of a row of x, two for
// each of four instructions, and a pack of 16 columns, two for each of eight fragments.
#pragma once

#include "metal/matmul/fragment.h"
#include "metal/matmul/tile.h"

namespace moe {

// A SIMD group's share: `Height` fragments of rows, by 64 columns.
template <typename P, int Height>
struct UntransposedSums {
  using F = typename P::Up;
  static MOE_CONSTANT int kPack = 16;
  static MOE_CONSTANT int kBK = 32;
  static MOE_CONSTANT int kDistance = F::Codes::kDistance;
  // A float32 result shows the rounding of a long running sum.
  static MOE_CONSTANT bool kSumsStepsApart = is_same_v<typename P::Out, float>;

  float2 sums[Height][kPack / 2];
  const device typename P::X* x[Height];
  // At the lane's columns of the first weight row, though its codes advance.
  WeightRow<F> weights;
  int x_k;
  int weights_k;

  template <bool Checked>
  MOE_FUNC void add_step(const thread Tile<P>& tile, int first_k, size_t row_bytes) thread {
    Elements<typename P::X, 8> rows[Height] = {};
    MOE_UNROLL
    for (int m = 0; m < Height; m++) {
      if (!Checked || first_k + x_k < tile.K) rows[m].load(x[m]);
      x[m] += kBK;
    }
    uint words[4][(kPack * F::kBits + 31) / 32] = {};
    StoredScale<F> scales[4] = {};
    MOE_UNROLL
    for (int d = 0; d < 4; d++) {
      const int k = first_k + weights_k + 2 * d;
      if (!Checked || k < tile.K) {
        load_words<kPack * F::kBits / 8>(weights.codes, words[d]);
        scales[d] = weights.stored_scale(uint(tile.up.template scale_offset<F>(k)));
      }
      weights.codes += row_bytes * (d < 3 ? 2 : kBK - 6);
    }
    MOE_UNROLL
    for (int j = 0; j < kPack / 2; j++) {
      float2 own[Height];
      MOE_UNROLL
      for (int m = 0; m < Height; m++) own[m] = kSumsStepsApart ? float2(0.0f) : sums[m][j];
      MOE_UNROLL
      for (int d = 0; d < 4; d++) {
        const Pair pair = F::dequantize(words[d], pair_start<kDistance>(j), scales[d].widen());
        MOE_UNROLL
        for (int m = 0; m < Height; m++) {
          multiply_add(own[m], float2{rows[m].at(2 * d), rows[m].at(2 * d + 1)},
                       float2{pair.low, pair.high});
        }
      }
      MOE_UNROLL
      for (int m = 0; m < Height; m++) sums[m][j] = kSumsStepsApart ? sums[m][j] + own[m] : own[m];
    }
  }

  MOE_FUNC void run(const thread Tile<P>& tile, int first_row, int first_column, int lane) thread {
    const int column = first_column + fragment_column(lane) / 2 * kPack;
    // Columns past the end repeat the last pack, and their sums go unused.
    const int position = min(tile.first_column + column, tile.N - kPack);
    const size_t row_bytes =
        size_t(tile.up.template row_bytes<F>()) * size_t(tile.up.all.p.row_step);
    x_k = fragment_column(lane) * 4;
    weights_k = fragment_row(lane) / 2 * 8 + fragment_row(lane) % 2;
    weights = tile.up.template row<F>(0);
    weights.codes += size_t(weights_k) * row_bytes + uint(position) / 8 * F::kBits;
    weights.scales += weights.scale_index(position);
    weights.biases += weights.scale_index(position);
    MOE_UNROLL
    for (int m = 0; m < Height; m++) {
      x[m] = tile.x_row(first_row + 8 * m + fragment_row(lane)) + x_k;
      MOE_UNROLL
      for (int j = 0; j < kPack / 2; j++) sums[m][j] = float2(0.0f);
    }

    int k = 0;
    for (; k + kBK <= tile.K; k += kBK) add_step<false>(tile, k, row_bytes);
    if (k < tile.K) add_step<true>(tile, k, row_bytes);

    // With no transpose, all columns finish alike.
    const Finish finish = tile.finish(tile.up, 0);
    MOE_UNROLL
    for (int m = 0; m < Height; m++) {
      const OutRow<P> row = tile.out_row(first_row + 8 * m + fragment_row(lane));
      MOE_UNROLL
      for (int j = 0; j < kPack / 2; j++) {
        const int own = column + pair_start<kDistance>(j);
        tile.store(row, own, 0.0f, finish.of(sums[m][j].x));
        tile.store(row, own + kDistance, 0.0f, finish.of(sums[m][j].y));
      }
    }
  }
};

// Each of four SIMD groups takes 16 rows by 64 columns.
template <int BM, int BN>
struct SimdgroupUntransposedLoop {
  static MOE_CONSTANT int kBM = BM;
  static MOE_CONSTANT int kBN = BN;
  static MOE_CONSTANT int kRowStep = 16;
  static MOE_CONSTANT bool kIsPersistent = false;
  static MOE_CONSTANT int kThreads = 4 * kSimdSize;
  static MOE_CONSTANT int kStagedVectors = 1;
  static_assert(BM % 16 == 0 && BN % 64 == 0 && BM * BN == 4 * 16 * 64, "four whole shares");

  template <typename P>
  MOE_FUNC static void run(const thread Tile<P>& tile, threadgroup uint4*, int simd, int lane) {
    const int first_row = simd / (BN / 64) * 16;
    const int first_column = simd % (BN / 64) * 64;
    if (first_row >= tile.rows || tile.first_column + first_column >= tile.N) return;
    if (tile.rows - first_row <= 8) {
      UntransposedSums<P, 1> sums;
      sums.run(tile, first_row, first_column, lane);
    } else {
      UntransposedSums<P, 2> sums;
      sums.run(tile, first_row, first_column, lane);
    }
  }
};

}  // namespace moe
