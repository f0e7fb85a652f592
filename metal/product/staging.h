// Fills threadgroup memory with one step along K, for engines that multiply from there. Whatever
// lies past the end of a row, a line or the tile is written as zero and never read.
#pragma once

#include "metal/product/tile.h"

namespace moe {

// Every format's groups hold whole runs of this many codes.
MOE_CONSTANT int kShortRun = 16;

template <typename X, int Depth, int Threads>
struct Staging {
  static MOE_CONSTANT int kPerVector = 16 / sizeof(X);
  // One vector of padding spreads a column of the tile over the memory banks.
  static MOE_CONSTANT int kStride = Depth + kPerVector;
  static MOE_CONSTANT int kVectorsPerLine = kStride / kPerVector;

  // Stages the first `rows` rows, which may be more than the tile has.
  template <typename P>
  MOE_FUNC static void rows_of_x(const thread Tile<P>& tile, int rows, int first_k,
                                 threadgroup uint4* staged, int thread_index) {
    constexpr int kAcross = Depth / kPerVector;
    const int k = first_k + thread_index % kAcross * kPerVector;
    for (int row = thread_index / kAcross; row < rows; row += Threads / kAcross) {
      uint4 values{0, 0, 0, 0};
      if (row < tile.rows && k < tile.inner) {
        values = *reinterpret_cast<const device uint4*>(tile.x_row(row) + k);
      }
      staged[row * kVectorsPerLine + thread_index % kAcross] = values;
    }
  }

  // Stages `Lines` lines of `Depth` weights. Gate and up alternate, so that the lane that holds a
  // gate's sum also holds its up's. A thread loads a scale for each run of `Run` codes.
  template <int Lines, int Run, typename P>
  MOE_FUNC static void weights(const thread Tile<P>& tile, int first_k, threadgroup uint4* staged,
                               int thread_index) {
    static_assert(Depth % Run == 0, "a step along K holds whole runs of codes");
    constexpr int kRuns = Lines * Depth / Run;
    constexpr int kRunsPerSide = kRuns / P::kSides;
    static_assert(kRuns % Threads == 0, "every thread stages as many runs");
    MOE_UNROLL
    for (int turn = 0; turn < kRuns / Threads; turn++) {
      const int run = turn * Threads + thread_index;
      if constexpr (!P::kLinesAreColumns) {
        across<Run>(tile.up, run, tile.first_column, first_k, staged);
      } else if constexpr (!P::kGated) {
        along<Run, 1>(tile.up, run, tile.first_column, first_k, staged);
      } else if (run < kRunsPerSide) {
        along<Run, 2>(tile.gate, run, tile.first_column, first_k, staged);
      } else {
        along<Run, 2>(tile.up, run - kRunsPerSide, tile.first_column, first_k,
                      staged + kVectorsPerLine);
      }
    }
  }

  template <int Run, typename F>
  MOE_FUNC static void decode_run(Matrix<F> matrix, int index, int position, thread float* values) {
    uint words[(Run * F::kBits + 31) / 32] = {};
    Scale scale{0.0f, 0.0f};
    if (index < matrix.lines && position < matrix.length) {
      const Line<F> line = matrix.line(index);
      line.template load<Run>(position, words);
      scale = line.scale(position);
    }
    MOE_UNROLL
    for (int i = 0; i < Run; i++) values[i] = F::decode(words, i, scale);
  }

  // A run of codes lies along K, and goes to every `Spacing`-th staged line.
  template <int Run, int Spacing, typename F>
  MOE_FUNC static void along(Matrix<F> matrix, int run, int first_column, int first_k,
                             threadgroup uint4* staged) {
    const int column = run / (Depth / Run);
    const int k = run % (Depth / Run) * Run;
    float values[Run];
    decode_run<Run>(matrix, first_column + column, first_k + k, values);
    threadgroup uint4* to = staged + column * Spacing * kVectorsPerLine + k / kPerVector;
    MOE_UNROLL
    for (int i = 0; i < Run / kPerVector; i++) to[i] = packed<X>(values + i * kPerVector);
  }

  // A run of codes lies across the columns, and is turned as it is written.
  template <int Run, typename F>
  MOE_FUNC static void across(Matrix<F> matrix, int run, int first_column, int first_k,
                              threadgroup uint4* staged) {
    const int column = run / Depth * Run;
    const int k = run % Depth;
    float values[Run];
    decode_run<Run>(matrix, first_k + k, first_column + column, values);
    threadgroup X* to = reinterpret_cast<threadgroup X*>(staged) + column * kStride + k;
    MOE_UNROLL
    for (int i = 0; i < Run; i++) to[i * kStride] = static_cast<X>(values[i]);
  }
};

}  // namespace moe
