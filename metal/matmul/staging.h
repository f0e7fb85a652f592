// Fills threadgroup memory with steps along K, for loops that multiply from there. Only a last,
// short step is checked: what lies past K is then written as zero and never read.
#pragma once

#include "metal/matmul/loader.h"
#include "metal/matmul/tile.h"

namespace moe {

// Rows of `BK` elements of type T.
template <typename T, int BK>
struct Stage {
  static MOE_CONSTANT int kPerVector = 16 / sizeof(T);
  // One vector of padding spreads a column of the tile over the memory banks.
  static MOE_CONSTANT int kStride = BK + kPerVector;
  static MOE_CONSTANT int kVectorsPerRow = kStride / kPerVector;

  template <int Count>
  MOE_FUNC static void store(const thread float* values, threadgroup uint4* to) {
    MOE_UNROLL
    for (int i = 0; i < Count / kPerVector; i++) to[i] = packed<T>(values + i * kPerVector);
  }
};

template <typename P, typename T, int BM, int BK, int Threads>
struct RowStager {
  using X = typename P::X;
  using To = Stage<T, BK>;
  static MOE_CONSTANT int kAcross = BK / 8;
  static MOE_CONSTANT int kSpacing = Threads / kAcross;
  static MOE_CONSTANT int kTurns = ceil_div(BM, kSpacing);

  const device X* from[kTurns];
  int first_row;
  int own_k;

  MOE_FUNC void start(const thread Tile<P>& tile, int thread_index) thread {
    first_row = thread_index / kAcross;
    own_k = thread_index % kAcross * 8;
    MOE_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      from[turn] = tile.x_row(min(first_row + turn * kSpacing, BM - 1)) + own_k;
    }
  }

  // Stages the first `rows` rows. `left` elements of K remain.
  template <bool Checked>
  MOE_FUNC void step(int rows, int left, threadgroup uint4* staged) thread {
    MOE_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      const int row = first_row + turn * kSpacing;
      if (row >= rows) continue;
      Elements<X, 8> values = {};
      if (!Checked || own_k < left) values.load(from[turn]);
      from[turn] += BK;
      threadgroup uint4* to = staged + row * To::kVectorsPerRow + own_k / To::kPerVector;
      MOE_UNROLL
      for (int i = 0; i < 8 / To::kPerVector; i++) to[i] = values.template as<T>(i);
    }
  }
};

// Stages `BN` weight rows. Gate and up alternate, so that the lane that holds a gate's sum also
// holds its up's.
template <typename P, typename T, int BN, int BK, int Threads, bool Transpose = P::kTranspose>
struct WeightStager {
  using To = Stage<T, BK>;
  static MOE_CONSTANT int kPack = BN * BK / Threads < P::kPack ? BN * BK / Threads : P::kPack;
  static MOE_CONSTANT int kAcross = BK / kPack;
  static MOE_CONSTANT int kSpacing = Threads / kAcross;
  static MOE_CONSTANT int kTurns = BN / kSpacing;
  static_assert(BK % kPack == 0 && BN % kSpacing == 0, "every thread stages as many whole packs");
  using Loader = WeightLoader<P, kTurns, kPack>;

  Loader weights;
  int first_n;
  int own_k;

  MOE_FUNC void start(const thread Tile<P>& tile, int thread_index) thread {
    first_n = thread_index / kAcross;
    own_k = thread_index % kAcross * kPack;
    const bool is_gate = P::kGated && first_n % 2 == 0;
    weights.start(P::either(tile.up, tile.gate, is_gate), is_gate,
                  tile.first_column + first_n / P::kProjections, kSpacing / P::kProjections, own_k);
  }

  template <bool Checked>
  MOE_FUNC void step(const thread Tile<P>& tile, int first_k, threadgroup uint4* staged) thread {
    weights.load(!Checked || first_k + own_k < tile.K);
    weights.advance(first_k + own_k, BK);
    MOE_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      float values[kPack];
      MOE_UNROLL
      for (int j = 0; j < kPack / 2; j++) {
        const int i = pair_start<Loader::kDistance>(j);
        const Pair pair = weights.pair(turn, i);
        values[i] = pair.low;
        values[i + Loader::kDistance] = pair.high;
      }
      To::template store<kPack>(values, staged + (first_n + turn * kSpacing) * To::kVectorsPerRow +
                                            own_k / To::kPerVector);
    }
  }
};

// Without a transpose a pack lies across the columns, and is turned as it is written.
template <typename P, typename T, int BN, int BK, int Threads>
struct WeightStager<P, T, BN, BK, Threads, false> {
  // Every format's groups hold whole packs of this many codes.
  static MOE_CONSTANT int kPack = 16;
  static_assert(Threads % BK == 0 && BN * BK % (kPack * Threads) == 0,
                "as many packs for every thread");

  int first_n;
  int own_k;

  MOE_FUNC void start(const thread Tile<P>&, int thread_index) thread {
    first_n = thread_index / BK * kPack;
    own_k = thread_index % BK;
  }

  template <bool Checked>
  MOE_FUNC void step(const thread Tile<P>& tile, int first_k, threadgroup uint4* staged) thread {
    const WeightRow<typename P::Up> row = tile.up.template row<typename P::Up>(first_k + own_k);
    MOE_UNROLL
    for (int n = 0; n < BN; n += Threads / BK * kPack) {
      float values[kPack] = {};
      if (!Checked || first_k + own_k < tile.K) {
        row.template dequantize<kPack>(min(tile.first_column + first_n + n, tile.N - kPack),
                                       values);
      }
      threadgroup T* to =
          reinterpret_cast<threadgroup T*>(staged) + (first_n + n) * Stage<T, BK>::kStride + own_k;
      MOE_UNROLL
      for (int i = 0; i < kPack; i++) to[i * Stage<T, BK>::kStride] = static_cast<T>(values[i]);
    }
  }
};

}  // namespace moe
