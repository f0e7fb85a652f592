// Fills threadgroup memory with one step along K, for engines that multiply from there. Whatever
// lies past the end of a row, a weight row or the tile is written as zero and never read.
#pragma once

#include "metal/matmul/tile.h"

namespace moe {

// Every format's groups hold whole packs of this many codes.
MOE_CONSTANT int kShortPack = 16;

template <typename X, int BK, int Threads>
struct Staging {
  static MOE_CONSTANT int kPerVector = 16 / sizeof(X);
  // One vector of padding spreads a column of the tile over the memory banks.
  static MOE_CONSTANT int kStride = BK + kPerVector;
  static MOE_CONSTANT int kVectorsPerRow = kStride / kPerVector;

  // Stages the first `rows` rows, which may be more than the tile has.
  template <typename P>
  MOE_FUNC static void rows_of_x(const thread Tile<P>& tile, int rows, int first_k,
                                 threadgroup uint4* staged, int thread_index) {
    constexpr int kAcross = BK / kPerVector;
    const int k = first_k + thread_index % kAcross * kPerVector;
    for (int row = thread_index / kAcross; row < rows; row += Threads / kAcross) {
      uint4 values{0, 0, 0, 0};
      if (row < tile.rows && k < tile.K) {
        values = *reinterpret_cast<const device uint4*>(tile.x_row(row) + k);
      }
      staged[row * kVectorsPerRow + thread_index % kAcross] = values;
    }
  }

  // Stages `Weight rows` weight rows of `BK` weights. Gate and up alternate, so that the lane that
  // holds a gate's sum also holds its up's. A thread loads a scale for each pack of `Pack` codes.
  template <int BN, int Pack, typename P>
  MOE_FUNC static void weights(const thread Tile<P>& tile, int first_k, threadgroup uint4* staged,
                               int thread_index) {
    static_assert(BK % Pack == 0, "a step along K holds whole packs of codes");
    constexpr int kPacks = BN * BK / Pack;
    constexpr int kPacksPerProjection = kPacks / P::kProjections;
    static_assert(kPacks % Threads == 0, "every thread stages as many packs");
    MOE_UNROLL
    for (int turn = 0; turn < kPacks / Threads; turn++) {
      const int pack = turn * Threads + thread_index;
      if constexpr (!P::kTranspose) {
        across<Pack>(tile.up, pack, tile.first_column, first_k, staged);
      } else if constexpr (!P::kGated) {
        along<Pack, 1>(tile.up, pack, tile.first_column, first_k, staged);
      } else if (pack < kPacksPerProjection) {
        along<Pack, 2>(tile.gate, pack, tile.first_column, first_k, staged);
      } else {
        along<Pack, 2>(tile.up, pack - kPacksPerProjection, tile.first_column, first_k,
                       staged + kVectorsPerRow);
      }
    }
  }

  template <int Pack, typename F>
  MOE_FUNC static void decode_pack(Matrix<F> matrix, int index, int position,
                                   thread float* values) {
    uint words[(Pack * F::kBits + 31) / 32] = {};
    Scale scale{0.0f, 0.0f};
    if (index < matrix.w_rows && position < matrix.length) {
      const WeightRow<F> w_row = matrix.w_row(index);
      w_row.template load<Pack>(position, words);
      scale = w_row.scale(position);
    }
    MOE_UNROLL
    for (int i = 0; i < Pack; i++) values[i] = F::decode(words, i, scale);
  }

  // A pack of codes lies along K, and goes to every `Spacing`-th staged weight row.
  template <int Pack, int Spacing, typename F>
  MOE_FUNC static void along(Matrix<F> matrix, int pack, int first_column, int first_k,
                             threadgroup uint4* staged) {
    const int column = pack / (BK / Pack);
    const int k = pack % (BK / Pack) * Pack;
    float values[Pack];
    decode_pack<Pack>(matrix, first_column + column, first_k + k, values);
    threadgroup uint4* to = staged + column * Spacing * kVectorsPerRow + k / kPerVector;
    MOE_UNROLL
    for (int i = 0; i < Pack / kPerVector; i++) to[i] = packed<X>(values + i * kPerVector);
  }

  // A pack of codes lies across the columns, and is turned as it is written.
  template <int Pack, typename F>
  MOE_FUNC static void across(Matrix<F> matrix, int pack, int first_column, int first_k,
                              threadgroup uint4* staged) {
    const int column = pack / BK * Pack;
    const int k = pack % BK;
    float values[Pack];
    decode_pack<Pack>(matrix, first_k + k, first_column + column, values);
    threadgroup X* to = reinterpret_cast<threadgroup X*>(staged) + column * kStride + k;
    MOE_UNROLL
    for (int i = 0; i < Pack; i++) to[i * kStride] = static_cast<X>(values[i]);
  }
};

}  // namespace moe
