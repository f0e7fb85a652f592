// The loop for every Apple GPU. Weights are the matrix instruction's tall operand, and are decoded
// straight into its registers as float32, so a tile can be as few as eight rows of x and nothing is
// rounded. The tile's height picks the loop, so one launch serves experts of every size.
//
// The order along K is free, as long as both operands keep to it. So in each step the four lanes of
// a weight row take a pack each, and the eight lanes of a row of x take half a pack each.
#pragma once

#include "metal/loops/vector.h"
#include "metal/matmul/fragment.h"
#include "metal/matmul/loader.h"
#include "metal/matmul/tile.h"

namespace moe {

// Eight rows of x as the right operand, for one step: a lane holds `Count` elements of two rows.
template <typename X, int Count>
struct RowFragment {
  const device X* from[2];
  Elements<X, Count> values[2];

  template <typename P>
  MOE_FUNC void start(const thread Tile<P>& tile, int first_row, int first_k, int lane) thread {
    MOE_UNROLL
    for (int m = 0; m < 2; m++) {
      from[m] =
          tile.x_row(first_row + fragment_column(lane) + m) + first_k + fragment_row(lane) * Count;
    }
  }

  MOE_FUNC void load(bool is_inside) thread {
    MOE_UNROLL
    for (int m = 0; m < 2; m++) {
      values[m] = {};
      if (is_inside) values[m].load(from[m]);
      from[m] += 8 * Count;
    }
  }
};

// Four SIMD groups side by side, each with all of the tile's rows and a quarter of its weight rows.
template <typename P, int BM, int BN>
struct SimdgroupTile {
  static MOE_CONSTANT int kSimds = 4;
  static MOE_CONSTANT int kDown = BM / 8;
  static MOE_CONSTANT int kAcross = BN / 8 / kSimds;
  static MOE_CONSTANT int kPack = P::kPack < 16 ? P::kPack : 16;
  static MOE_CONSTANT int kBK = 4 * kPack;
  // Matrix instructions that a step takes for each fragment of the sums.
  static MOE_CONSTANT int kDepth = kPack / 2;
  // Codes are decoded in pairs, which serve two of those instructions.
  static MOE_CONSTANT int kTurns = kDepth / 2;
  using Loader = WeightLoader<P, kAcross, kPack>;
  using Rows = RowFragment<typename P::X, kDepth>;
  static MOE_CONSTANT int kDistance = Loader::kDistance;
  static_assert(kDown <= kSimds, "each fragment of rows needs a SIMD group to load it");

  Loader weights;
  float2 sums[kDown][kAcross];
  int simd;
  int lane;

  // With a gate, it has a fragment's odd rows.
  MOE_FUNC bool takes_gate() const thread { return P::kGated && (lane & kNextRowLane) != 0; }
  MOE_FUNC int first_column() const thread {
    return (8 * simd + fragment_row(lane)) / P::kProjections * kAcross;
  }
  MOE_FUNC int weights_k() const thread { return fragment_column(lane) / 2 * kPack; }

  // Sums over the whole steps, with the loop for the least height that covers the tile's rows.
  template <int Height>
  MOE_FUNC void add_whole_steps(const thread Tile<P>& tile, threadgroup float4* shared) thread {
    if constexpr (Height < kDown) {
      if (tile.rows > 8 * Height) return add_whole_steps<Height + 1>(tile, shared);
    }
    add_steps<Height, false>(tile, 0, tile.K / kBK * kBK, shared);
  }

  // One fragment of rows comes straight from device memory, with no barrier. Of more, each SIMD
  // group widens one, and all read them back in the fragments' own order.
  template <int Height, bool Checked>
  MOE_FUNC void add_steps(const thread Tile<P>& tile, int first_k, int end_k,
                          threadgroup float4* shared) thread {
    Rows rows;
    rows.start(tile, 8 * min(simd, Height - 1), first_k, lane);
    shared += lane;
    for (int k = first_k; k < end_k; k += kBK) {
      const bool has_x = !Checked || k + fragment_row(lane) * kDepth < tile.K;
      weights.load(!Checked || k + weights_k() < tile.K);
      weights.advance(k + weights_k(), kBK);
      if constexpr (Height == 1) {
        rows.load(has_x);
      } else {
        if (Height == kSimds || simd < Height) {
          rows.load(has_x);
          MOE_UNROLL
          for (int j = 0; j < kTurns; j++)
            shared[(simd * kTurns + j) * kSimdSize] = of_turn(rows, j);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
      }
      multiply<Height>(rows, shared);
      if constexpr (Height > 1) threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  // Instruction d takes codes d and d + kDepth of each pack. These are a turn's two instructions.
  static MOE_CONSTANT bool kPairsSpanHalves = kDistance == kDepth;
  MOE_FUNC static constexpr int first_of(int turn) {
    return kPairsSpanHalves ? 2 * turn : pair_start<kDistance>(turn);
  }
  MOE_FUNC static constexpr int second_of(int turn) {
    return first_of(turn) + (kPairsSpanHalves ? 1 : kDistance);
  }

  MOE_FUNC static float4 of_turn(const thread Rows& rows, int turn) {
    return float4{rows.values[0].at(first_of(turn)), rows.values[1].at(first_of(turn)),
                  rows.values[0].at(second_of(turn)), rows.values[1].at(second_of(turn))};
  }

  template <int Height>
  MOE_FUNC void multiply(const thread Rows& own, const threadgroup float4* shared) thread {
    MOE_UNROLL
    for (int j = 0; j < kTurns; j++) {
      float2 left[2][kAcross];
      MOE_UNROLL
      for (int n = 0; n < kAcross; n++) {
        const Pair a = weights.pair(n, first_of(j));
        const Pair b = weights.pair(n, kPairsSpanHalves ? second_of(j) : first_of(j) + kDepth);
        left[0][n] = float2{a.low, kPairsSpanHalves ? a.high : b.low};
        left[1][n] = float2{kPairsSpanHalves ? b.low : a.high, b.high};
      }
      MOE_UNROLL
      for (int m = 0; m < Height; m++) {
        const float4 right = Height == 1 ? of_turn(own, j) : shared[(m * kTurns + j) * kSimdSize];
        MOE_UNROLL
        for (int n = 0; n < kAcross; n++)
          multiply_add(sums[m][n], left[0][n], float2{right.x, right.y});
        MOE_UNROLL
        for (int n = 0; n < kAcross; n++)
          multiply_add(sums[m][n], left[1][n], float2{right.z, right.w});
      }
    }
  }

  // A lane holds kAcross adjacent columns of two rows. With a gate, it trades with the lane that
  // holds the other projection, and each finishes one of the rows.
  MOE_FUNC void store(const thread Tile<P>& tile) thread {
    const Matrix own = P::either(tile.up, tile.gate, takes_gate());
    Finish finishes[kAcross];
    MOE_UNROLL
    for (int n = 0; n < kAcross; n++) finishes[n] = tile.finish(own, first_column() + n);
    MOE_UNROLL
    for (int m = 0; m < kDown; m++) {
      if (8 * m >= tile.rows) continue;
      const int row = 8 * m + fragment_column(lane);
      const OutRow<P> upper = tile.out_row(row + int(takes_gate()));
      const OutRow<P> lower = tile.out_row(row + 1);
      MOE_UNROLL
      for (int n = 0; n < kAcross; n++) {
        const float first = finishes[n].of(sums[m][n].x);
        const float second = finishes[n].of(sums[m][n].y);
        if constexpr (P::kGated) {
          const float given = simd_shuffle_xor(takes_gate() ? first : second, kNextRowLane);
          tile.store(upper, first_column() + n, takes_gate() ? second : given,
                     takes_gate() ? given : first);
        } else {
          tile.store(upper, first_column() + n, 0.0f, first);
          tile.store(lower, first_column() + n, 0.0f, second);
        }
      }
    }
  }
};

template <int BM, int BN>
struct SimdgroupLoop {
  static MOE_CONSTANT int kBM = BM;
  static MOE_CONSTANT int kBN = BN;
  static MOE_CONSTANT int kRowStep = 8;
  static MOE_CONSTANT bool kIsPersistent = false;
  static MOE_CONSTANT int kThreads = 4 * kSimdSize;
  // 64 float32 elements of each row.
  static MOE_CONSTANT int kStagedVectors = BM == 8 ? 1 : BM * 16;

  template <typename P>
  MOE_FUNC static void run(const thread Tile<P>& tile, threadgroup uint4* staged, int simd,
                           int lane) {
    // A matrix instruction would spend most of its time on padding.
    if constexpr (VectorLoop<2, BN>::kThreads == kThreads) {
      if (tile.rows <= 2) return VectorLoop<2, BN>::run(tile, staged, simd, lane);
    }
    using Own = SimdgroupTile<P, BM, BN>;
    threadgroup float4* shared = reinterpret_cast<threadgroup float4*>(staged);
    Own own;
    own.simd = simd;
    own.lane = lane;
    own.weights.start(P::either(tile.up, tile.gate, own.takes_gate()), own.takes_gate(),
                      tile.first_column + own.first_column(), 1, own.weights_k());
    MOE_UNROLL
    for (int i = 0; i < Own::kDown * Own::kAcross; i++) {
      own.sums[i / Own::kAcross][i % Own::kAcross] = float2(0.0f);
    }
    own.template add_whole_steps<1>(tile, shared);
    // Hardly any model has a short last step, so it gets one loop for all heights.
    if constexpr (P::kLeastK % Own::kBK != 0) {
      own.template add_steps<Own::kDown, true>(tile, tile.K / Own::kBK * Own::kBK, tile.K, shared);
    }
    own.store(tile);
  }
};

}  // namespace moe
