// The cuda engine on Hopper. Packed codes and rows of x stream through shared memory, and weights
// are decoded into registers. The weights are wgmma's tall operand, so a tile can be as few as
// eight rows of x.
#pragma once

#include "cuda/streams.h"

namespace moe {

// The hidden activation is rounded to 16 bits here, far above these functions' error. With the
// exact ones, the epilogue of a tall tile takes a quarter as many instructions as its loop.
struct QuickMath {
  MOE_FUNC static float exp(float value) { return __expf(value); }
  MOE_FUNC static float tanh(float value) { return tanhf(value); }
  MOE_FUNC static float divide(float top, float bottom) { return __fdividef(top, bottom); }
};

// One warpgroup multiplies each 64 lines. `Copiers` more threads feed them, or with none they feed
// themselves. `Bytes` of shared memory hold as many steps along K as fit.
template <typename X, int Rows, int Lines, int MostDepth, int Copiers, int Bytes, int LineAlignment>
struct WgmmaEngine {
  static constexpr int kRows = Rows;
  static constexpr int kLines = Lines;
  static constexpr int kMultipliers = 2 * Lines;
  static constexpr int kThreads = kMultipliers + Copiers;
  static constexpr int kCopiers = Copiers != 0 ? Copiers : kMultipliers;
  static constexpr int kStagedVectors = 1;
  static constexpr int kSwizzleBytes = 1024;
  // The tallest tiles have a multiprocessor to themselves, and their sums need most of it.
  static constexpr bool kTradesRegisters = Copiers == 128 && Rows > 128;
  static constexpr int kCopierRegisters = 104;
  static constexpr int kMultiplierRegisters =
      (65536 / kThreads / 8 * 8 * kThreads - kCopierRegisters * Copiers) / kMultipliers / 8 * 8;
  static_assert(MostDepth % 64 == 0 && Lines % 64 == 0, "whole swizzled rows and warpgroups");

  template <typename P>
  MOE_FUNC static void run(const Tile<P>& tile, uint4*, int simd, int) {
    extern __shared__ uint4 dynamic_memory[];
    uchar* memory = reinterpret_cast<uchar*>(dynamic_memory);
    memory += -uint(__cvta_generic_to_shared(memory)) % kSwizzleBytes;
    constexpr int kShortest = Rows <= 16 ? 8 : Rows <= 96 ? 16 : 32;
    if (Copiers != 0 && simd * kSimdSize >= kMultipliers) {
      if constexpr (kTradesRegisters) hopper::give_registers<kCopierRegisters>();
      run_shortest<kShortest, true>(tile, memory);
    } else {
      if constexpr (kTradesRegisters) hopper::take_registers<kMultiplierRegisters>();
      run_shortest<kShortest, false>(tile, memory);
    }
  }

  // An expert's last tile is usually short, and a shorter product takes less time.
  template <int Count, bool IsCopier, typename P>
  MOE_FUNC static void run_shortest(const Tile<P>& tile, uchar* memory) {
    if constexpr (Count < Rows) {
      constexpr int kNext = Count + (Count < 16 ? 8 : Rows <= 96 ? 16 : 32);
      if (tile.rows > Count) return run_shortest<kNext, IsCopier>(tile, memory);
    }
    if constexpr (IsCopier) {
      feed<Count, depth_for<Count, P>()>(tile, memory);
    } else {
      multiply<Count, depth_for<Count, P>()>(tile, memory);
    }
  }

  // The ring of stages, and the copying into it.
  template <int Count, typename P, int Depth>
  struct Ring {
    using First = WeightStream<X, typename P::Gate, Lines / 2, Depth, kCopiers, LineAlignment>;
    using Second = WeightStream<X, typename P::Up, Lines / 2, Depth, kCopiers, LineAlignment>;
    static constexpr int kXBytes = Count * Depth * sizeof(X);
    static constexpr int kWeightBytes = First::kBytes + Second::kBytes;
    static constexpr int kStages = (Bytes - kSwizzleBytes) / (kXBytes + kWeightBytes);
    // With room to spare, a step's last products run on into the next step.
    static constexpr int kInUse = Count >= 64 && kStages >= 4 ? 2 : 1;
    static constexpr int kAhead = kStages - kInUse;

    uchar* memory;
    First first;
    Second second;
    RowStream<X, Count, Depth, kCopiers> rows;

    MOE_FUNC static Matrix<typename P::Gate> first_matrix(const Tile<P>& tile) {
      if constexpr (P::kGated) {
        return tile.gate;
      } else {
        return tile.up;
      }
    }

    MOE_FUNC Ring(const Tile<P>& tile, uchar* memory, uint copier)
        : memory(memory),
          first(first_matrix(tile), tile.first_column, copier),
          second(tile.up, tile.first_column + (P::kGated ? 0 : Lines / 2), copier),
          rows(tile, copier) {}

    MOE_FUNC static int after(int stage, int steps) {
      return stage + steps - (stage + steps >= kStages ? kStages : 0);
    }
    MOE_FUNC uint x_at(int stage) const {
      return __cvta_generic_to_shared(memory) + stage * kXBytes;
    }
    MOE_FUNC uchar* weights_at(int stage) const {
      return memory + kStages * kXBytes + stage * kWeightBytes;
    }

    MOE_FUNC void start_copies(int first_k, int stage) const {
      if (first_k < rows.length) {
        const uint weights = __cvta_generic_to_shared(weights_at(stage));
        first.copy_codes(first_k, weights);
        second.copy_codes(first_k, weights + First::kBytes);
        rows.copy(first_k, x_at(stage));
      }
      hopper::commit_copies();
    }

    // Stores the scales of the step at `first_k`, and fetches the next step's.
    MOE_FUNC void pass_scales(int first_k, int stage) {
      first.store_scales(weights_at(stage));
      second.store_scales(weights_at(stage) + First::kBytes);
      first.fetch_scales(first_k + Depth);
      second.fetch_scales(first_k + Depth);
    }

    MOE_FUNC void fill() {
      first.fetch_scales(0);
      second.fetch_scales(0);
#pragma unroll 1
      for (int stage = 0; stage < kAhead; stage++) start_copies(stage * Depth, stage);
      pass_scales(0, 0);
    }

    // Called once all threads have begun the step at `first_k`.
    MOE_FUNC void refill(int first_k, int stage) {
      start_copies(first_k + kAhead * Depth, after(stage, kAhead));
      pass_scales(first_k + Depth, after(stage, 1));
    }
  };

  // Deeper steps meet less often, but two of them must fit.
  template <int Count, typename P, int Depth = MostDepth>
  static constexpr int depth_for() {
    if constexpr (Ring<Count, P, Depth>::kStages >= 2) {
      return Depth;
    } else {
      static_assert(Depth > 64, "too little shared memory for this tile");
      return depth_for<Count, P, Depth / 2>();
    }
  }

  template <int Count, int Depth, typename P>
  MOE_FUNC static void feed(const Tile<P>& tile, uchar* memory) {
    Ring<Count, P, Depth> ring(tile, memory, threadIdx.x - kMultipliers);
    ring.fill();
#pragma unroll 1
    for (int first_k = 0, stage = 0; first_k < tile.inner; first_k += Depth) {
      hopper::await_copies<Ring<Count, P, Depth>::kAhead - 1>();
      hopper::meet();
      ring.refill(first_k, stage);
      stage = ring.after(stage, 1);
    }
    hopper::meet();
  }

  template <int Count, int Depth, typename P>
  MOE_FUNC static void multiply(const Tile<P>& tile, uchar* memory) {
    using Stages = Ring<Count, P, Depth>;
    Stages ring(tile, memory, threadIdx.x);
    if (Copiers == 0) ring.fill();

    float sums[Count / 2] = {};
    hopper::pin(sums);
    uint decoded[2][2][4];
    __builtin_assume(tile.inner > 0);
#pragma unroll 1
    for (int first_k = 0, stage = 0; first_k < tile.inner; first_k += Depth) {
      if (Copiers == 0) hopper::await_copies<Stages::kAhead - 1>();
      hopper::meet();
      const uchar* codes = ring.weights_at(stage);
      const ulong x = hopper::swizzled_rows(ring.x_at(stage));

      // Two sets of registers: one is decoded while the matrix units read the other.
      MOE_UNROLL
      for (int k = 0; k < Depth; k += 32) {
        auto& own = decoded[k / 32 % 2];
        Stages::First::decode(codes, k, 0, own);
        Stages::Second::decode(codes + Stages::First::kBytes, k, 1, own);
        const ulong own_x = x + (k / 64 * Count * 128 + k % 64 * 2) / 16;
        hopper::pin(own);
        hopper::begin_products();
        hopper::multiply<X, Count>(sums, own[0], own_x);
        hopper::multiply<X, Count>(sums, own[1], own_x + 2);
        hopper::commit_products();
        if (Copiers == 0 && k == 32) ring.refill(first_k, stage);
        hopper::await_products<1>();
      }
      if (Stages::kInUse == 1) hopper::await_products<0>();
      stage = Stages::after(stage, 1);
    }
    hopper::await_products<0>();
    hopper::pin(sums);
    hopper::meet();
    store<Count>(tile, sums, memory);
  }

  // A lane holds one column of many rows, so the tile turns in shared memory on its way out.
  template <int Count, typename P>
  MOE_FUNC static void store(const Tile<P>& tile, const float (&sums)[Count / 2], uchar* memory) {
    using Out = typename P::Out;
    constexpr int kColumns = Lines / P::kSides;
    constexpr int kPerVector = 16 / sizeof(Out);
    constexpr int kStride = kColumns + kPerVector;
    static_assert(Rows * kStride * sizeof(Out) <= Bytes - kSwizzleBytes,
                  "no room to turn the tile");
    Out* turned = reinterpret_cast<Out*>(memory);

    const int column = threadIdx.x / 4;
    const int other = P::kGated ? column : column + Lines / 2;
    const int last = tile.columns - 1;
    const Finish second = tile.up.finish(min(tile.first_column + other, last));
    const Finish first = P::kGated ? tile.gate.finish(min(tile.first_column + column, last))
                                   : tile.up.finish(min(tile.first_column + column, last));
    MOE_UNROLL
    for (int i = 0; i < Count / 4; i++) {
      const int index = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      Out* row = turned + index * kStride;
      const float upper = first.of(sums[i / 2 * 4 + i % 2]) * tile.row_factor(index);
      const float lower = second.of(sums[i / 2 * 4 + i % 2 + 2]) * tile.row_factor(index);
      row[other] = P::template output<QuickMath>(upper, lower, tile.activation);
      if (!P::kGated) row[column] = P::template output<QuickMath>(0.0f, upper, tile.activation);
    }
    hopper::meet_first<kMultipliers>();

    const int width = min(kColumns, tile.columns - tile.first_column);
    constexpr int kAcross = kColumns / kPerVector;
    const int at = threadIdx.x % kAcross * kPerVector;
    constexpr int kDown = kMultipliers / kAcross;
    if (at >= width || threadIdx.x >= kDown * kAcross) return;
    for (int row = threadIdx.x / kAcross; row < tile.rows; row += kDown) {
      const Out* from = turned + row * kStride + at;
      Out* to = tile.out_row(row) + at;
      if (tile.columns % kPerVector == 0) {
        *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
      } else {
        for (int i = 0; i < min(kPerVector, width - at); i++) to[i] = from[i];
      }
    }
  }
};

}  // namespace moe
