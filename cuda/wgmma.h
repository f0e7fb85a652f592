// The loop for Hopper. Packed codes and rows of x stream through shared memory, and weights
// are decoded into registers. The weights are wgmma's tall operand, so a tile can be as few as
// eight rows of x. Threadgroups are persistent, so that one tile's copies overlap the last one's
// matmuls.
#pragma once

#include "cuda/producer.h"
#include "cuda/reader.h"

namespace moe {

// The hidden activation is rounded to 16 bits here, far above these functions' error. With the
// exact ones, the epilogue of a tall tile takes a quarter as many instructions as its loop.
struct QuickMath {
  MOE_FUNC static float exp(float value) { return __expf(value); }
  MOE_FUNC static float tanh(float value) { return tanhf(value); }
  MOE_FUNC static float divide(float top, float bottom) { return __fdividef(top, bottom); }
};

// `SplitK` warpgroups share each step of each 64 weight rows, and `Producers` more threads feed
// them. `RowAlignment` is the power of two, up to 16, that divides the bytes of every weight row. K
// is `Ragged` if `MostBK` does not divide it.
template <typename XType, int BM, int BN, int MostBK, int Producers, int SplitK, int Occupancy,
          int Bytes, int RowAlignment, bool Ragged, bool EvenColumns>
struct WgmmaLoop {
  using X = XType;
  static constexpr int kBM = BM;
  static constexpr int kRowStep = BM <= 16 ? 8 : 16;
  static constexpr int kBN = BN;
  static constexpr int kConsumers = 2 * BN * SplitK;
  static constexpr int kProducers = Producers;
  static constexpr int kThreads = kConsumers + Producers;
  static constexpr int kBytes = Bytes - (SplitK - 1) * BN * BM * sizeof(float);
  static constexpr int kRowAlignment = RowAlignment;
  static constexpr bool kRagged = Ragged;
  static constexpr bool kIsPersistent = true;
  static constexpr int kStagedVectors = 1;
  // Producers hand their spare registers to the sums of a tall tile.
  static constexpr bool kTradesRegisters = BM > 128;
  static constexpr int kProducerRegisters = 56;
  static constexpr int kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * kThreads - kProducerRegisters * Producers) / kConsumers / 8 * 8;
  static_assert(MostBK % 64 == 0 && BN % 64 == 0, "whole swizzled rows and warpgroups");
  static_assert(!kTradesRegisters || (Occupancy == 1 && Producers == 128), "warpgroups trade");

  // Deeper steps cost less, but three of them should fit.
  template <typename P, int BK = MostBK>
  MOE_FUNC static auto deepest_ring() {
    if constexpr (Ring<WgmmaLoop, P, BK>::kStages >= (BK > 64 ? 3 : 2)) {
      return Ring<WgmmaLoop, P, BK>{};
    } else {
      static_assert(BK > 64, "too little shared memory for this tile");
      return deepest_ring<P, BK / 2>();
    }
  }

  template <typename P>
  MOE_FUNC static void run(const Job<P>& job, int simd, int lane) {
    // The host does not know how many multiprocessors there are, and launches for the most.
    const uint groups = min(gridDim.x, Occupancy * hopper::multiprocessors());
    if (blockIdx.x >= groups) return;
    auto ring = deepest_ring<P>();
    ring.open();
    constexpr int kSimds = kConsumers / kSimdSize;
    if (simd >= kSimds) {
      if constexpr (kTradesRegisters) hopper::give_registers<kProducerRegisters>();
      produce(ring, job, groups, threadIdx.x - kConsumers);
    } else {
      if constexpr (kTradesRegisters) hopper::take_registers<kConsumerRegisters>();
      job.zero_dropped_slots(blockIdx.x * kSimds + simd, groups * kSimds, lane);
      while (true) {
        ring.await_filled();
        const TilePlace place = ring.signals().place;
        if (place.expert < 0) return;
        run_shortest<kRowStep>(job, place, ring);
      }
    }
  }

  // A shorter matmul takes less time. Each height takes time to compile, and an expert's rows are
  // shared evenly, so a tall tile has few heights in its lower half.
  template <int Count, typename P, typename Stages>
  MOE_FUNC static void run_shortest(const Job<P>& job, TilePlace place, Stages& ring) {
    if constexpr (BM > 96 && Count <= BM / 2 && Count % 48 != 0) {
      run_shortest<Count + kRowStep>(job, place, ring);
    } else {
      if constexpr (Count < BM) {
        if (place.rows > Count) return run_shortest<Count + kRowStep>(job, place, ring);
      }
      float sums[Count / 2] = {};
      multiply<Count>(job.tile(place), ring, sums);
      if (reduce_split_k<Count, Stages>(sums)) store<Count>(job, place, sums);
    }
  }

  template <int Count, typename P, typename Stages>
  MOE_FUNC static void multiply(const Tile<P>& tile, Stages& ring, float (&sums)[Count / 2]) {
    constexpr int kBK = Stages::kBK;
    const uint index = hopper::thread_index() / 4 % (BN / 2);
    const uint split = SplitK == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / (2 * BN), 0);
    constexpr int kSlice = kBK / SplitK;
    constexpr bool kLifts =
        PairDecoder<X, typename P::Gate>::kCanLift && PairDecoder<X, typename P::Up>::kCanLift;

    hopper::pin(sums);
    __builtin_assume(tile.K > 0);
#pragma unroll 1
    for (int first_k = 0; first_k < tile.K; first_k += kBK) {
      ring.await_filled();
      hopper::publish_copies();
      ring.enter_step(first_k);
      // Odd cases get a short loop of their own, which keeps branches out of the usual one.
      const int begin = first_k + split * kSlice;
      const bool is_whole = !Ragged || begin + kSlice <= tile.K;
      if (!is_whole || !add_slice<Count, kSlice, kLifts>(tile, ring, index, begin, sums)) {
#pragma unroll 1
        for (int k = begin; k < min(begin + kSlice, tile.K); k += 64) {
          add_slice<Count, 64, false>(tile, ring, index, k, sums);
        }
      }
      ring.release();
    }
    hopper::pin(sums);
  }

  // Returns false, and adds nothing, if it `Lifts` scales and one of them is too large for that.
  template <int Count, int Slice, bool Lifts, typename P, typename Stages>
  MOE_FUNC static bool add_slice(const Tile<P>& tile, const Stages& ring, uint index, uint first_k,
                                 float (&sums)[Count / 2]) {
    constexpr int kBK = Stages::kBK;
    static_assert(Slice % 64 == 0, "whole blocks of x");
    const RowReader<WgmmaLoop, typename P::Gate, kBK, Stages::kSpan, Slice, Lifts> first(
        first_half(tile), index, ring.codes(), ring.scales(), first_k);
    const RowReader<WgmmaLoop, typename P::Up, kBK, Stages::kSpan, Slice, Lifts> second(
        second_half(tile), index, ring.codes() + Stages::FirstCodes::kBytes,
        ring.scales() + Stages::FirstScales::kBytes, first_k);
    if (Lifts && hopper::any_in_warpgroup(first.has_large_scale || second.has_large_scale))
      return false;
    const uint first_block = Slice == kBK ? 0 : first_k % kBK / 64;
    const ulong x =
        hopper::swizzled_rows(hopper::shared_address(ring.x()) + first_block * BM * 128);

    // Two sets of registers: one is decoded while the matrix units read the other.
    uint decoded[2][2][4];
    MOE_UNROLL
    for (int k = 0; k < Slice; k += 32) {
      auto& own = decoded[k / 32 % 2];
      first.decode(k, 0, own);
      second.decode(k, 1, own);
      const ulong own_x = x + (k / 64 * BM * 128 + k % 64 * 2) / 16;
      hopper::pin(own);
      hopper::begin_wgmma();
      hopper::multiply<X, Count>(sums, own[0], own_x);
      hopper::multiply<X, Count>(sums, own[1], own_x + 2);
      hopper::commit_wgmma();
      hopper::await_wgmma<1>();
    }
    // Other warpgroups keep the matrix units busy meanwhile.
    hopper::await_wgmma<0>();
    return true;
  }

  // Adds the other split_k' sums to the first's, in order. True for the threads that then hold
  // them.
  template <int Count, typename Stages>
  MOE_FUNC static bool reduce_split_k(float (&sums)[Count / 2]) {
    if constexpr (SplitK == 1) return true;
    constexpr int kPerSplit = 2 * BN;
    float* shares = reinterpret_cast<float*>(Stages::memory() + kBytes) + threadIdx.x % kPerSplit;
    const int split = threadIdx.x / kPerSplit;
    MOE_UNROLL
    for (int i = 0; i < Count / 2; i++) {
      if (split != 0) shares[((split - 1) * Count / 2 + i) * kPerSplit] = sums[i];
    }
    hopper::meet<kConsumers>();
    MOE_UNROLL
    for (int i = 0; i < (SplitK - 1) * Count / 2; i++) {
      if (split == 0) sums[i % (Count / 2)] += shares[i * kPerSplit];
    }
    hopper::meet<kConsumers>();
    return split == 0;
  }

  // In two rows of every eight, a lane holds a gate and its up, or else two adjacent columns.
  template <int Count, typename P>
  MOE_FUNC static void store(const Job<P>& job, TilePlace place, const float (&sums)[Count / 2]) {
    using Out = typename P::Out;
    const Tile<P> tile = job.tile(place);
    const uint own_thread = hopper::thread_index();
    const int lane = own_thread % kSimdSize;
    const int column = tile.first_column + own_thread / 4 * (2 / P::kProjections);

    int out_rows[ceil_div(Count, kSimdSize)];
    float factors[ceil_div(Count, kSimdSize)];
    MOE_UNROLL
    for (int row = 0; row < Count; row += kSimdSize) {
      const int slot =
          row + lane < tile.rows ? job.schedule.slot(place.first_row + row + lane) : -1;
      out_rows[row / kSimdSize] = slot;
      factors[row / kSimdSize] = slot < 0 ? 1.0f : tile.row_scale(slot);
    }
    const int last = tile.N - 1;
    const Finish first = first_half(tile).matrix.finish(min(column, last));
    const Finish second = tile.up.finish(min(column + !P::kGated, last));

    Out* const out = hopper::kept(tile.out + column);
    MOE_UNROLL
    for (int i = 0; i < Count / 4; i++) {
      const int holder = i / 2 % 4 * 8 + lane % 4 * 2 + i % 2;
      const int row = __shfl_sync(~0u, out_rows[i / 8], holder);
      const float factor = P::kHasRowScales ? __shfl_sync(~0u, factors[i / 8], holder) : 1.0f;
      float upper = first.of(sums[i / 2 * 4 + i % 2]);
      float lower = second.of(sums[i / 2 * 4 + i % 2 + 2]);
      if constexpr (P::kHasLora) {
        const int own = column - tile.first_column;
        upper = tile.with_lora(upper, true, max(row, 0), own);
        lower = tile.with_lora(lower, false, max(row, 0), own + !P::kGated);
      }
      upper *= factor;
      lower *= factor;
      struct alignas(2 * sizeof(Out)) Two {
        Out left, right;
      } const pair{P::template output<QuickMath>(upper, P::kGated ? lower : upper, tile.activation),
                   P::template output<QuickMath>(lower, lower, tile.activation)};
      Out* to = hopper::strided(out, row, P::out_width(tile.N));
      const bool stores = row >= 0 && column <= last;
      if constexpr (!P::kGated && EvenColumns) {
        if (stores) *reinterpret_cast<Two*>(to) = pair;
      } else {
        if (stores) to[0] = pair.left;
        if (!P::kGated && stores && column < last) to[1] = pair.right;
        if (P::kKeepsBoth && stores) to[tile.N] = pair.right;
      }
    }
  }
};

}  // namespace moe
