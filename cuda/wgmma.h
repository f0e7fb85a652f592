// The cuda engine on Hopper. Packed codes and rows of x stream through shared memory, and weights
// are decoded into registers. The weights are wgmma's tall operand, so a tile can be as few as
// eight rows of x. Threadgroups stay, so that one tile's copies overlap the last one's products.
#pragma once

#include "cuda/feed.h"
#include "cuda/reader.h"

namespace moe {

// The hidden activation is rounded to 16 bits here, far above these functions' error. With the
// exact ones, the epilogue of a tall tile takes a quarter as many instructions as its loop.
struct QuickMath {
  MOE_FUNC static float exp(float value) { return __expf(value); }
  MOE_FUNC static float tanh(float value) { return tanhf(value); }
  MOE_FUNC static float divide(float top, float bottom) { return __fdividef(top, bottom); }
};

// `Ways` warpgroups share each step of each 64 lines, and `Copiers` more threads feed them.
// `LineAlignment` is the power of two, up to 16, that divides the bytes of every line. K is
// `Ragged` if `MostDepth` does not divide it.
template <typename XType, int Rows, int Lines, int MostDepth, int Copiers, int Ways, int Resident,
          int Bytes, int LineAlignment, bool Ragged, bool EvenColumns>
struct WgmmaEngine {
  using X = XType;
  static constexpr int kRows = Rows;
  static constexpr int kRowStep = Rows <= 16 ? 8 : 16;
  static constexpr int kLines = Lines;
  static constexpr int kMultipliers = 2 * Lines * Ways;
  static constexpr int kCopiers = Copiers;
  static constexpr int kThreads = kMultipliers + Copiers;
  static constexpr int kBytes = Bytes - (Ways - 1) * Lines * Rows * sizeof(float);
  static constexpr int kLineAlignment = LineAlignment;
  static constexpr bool kRagged = Ragged;
  static constexpr bool kTakesManyTiles = true;
  static constexpr int kStagedVectors = 1;
  // Copiers hand their spare registers to the sums of a tall tile.
  static constexpr bool kTradesRegisters = Rows > 128;
  static constexpr int kCopierRegisters = 56;
  static constexpr int kMultiplierRegisters =
      (65536 / kThreads / 8 * 8 * kThreads - kCopierRegisters * Copiers) / kMultipliers / 8 * 8;
  static_assert(MostDepth % 64 == 0 && Lines % 64 == 0, "whole swizzled rows and warpgroups");
  static_assert(!kTradesRegisters || (Resident == 1 && Copiers == 128), "warpgroups trade");

  // Deeper steps cost less, but three of them should fit.
  template <typename P, int Depth = MostDepth>
  MOE_FUNC static auto deepest_ring() {
    if constexpr (Ring<WgmmaEngine, P, Depth>::kStages >= (Depth > 64 ? 3 : 2)) {
      return Ring<WgmmaEngine, P, Depth>{};
    } else {
      static_assert(Depth > 64, "too little shared memory for this tile");
      return deepest_ring<P, Depth / 2>();
    }
  }

  template <typename P>
  MOE_FUNC static void run(const Job<P>& job, int simd, int lane) {
    // The host does not know how many multiprocessors there are, and launches for the most.
    const uint groups = min(gridDim.x, Resident * hopper::multiprocessors());
    if (blockIdx.x >= groups) return;
    auto ring = deepest_ring<P>();
    ring.open();
    constexpr int kSimds = kMultipliers / kSimdSize;
    if (simd >= kSimds) {
      if constexpr (kTradesRegisters) hopper::give_registers<kCopierRegisters>();
      feed(ring, job, groups, threadIdx.x - kMultipliers);
    } else {
      if constexpr (kTradesRegisters) hopper::take_registers<kMultiplierRegisters>();
      job.zero_dropped_slots(blockIdx.x * kSimds + simd, groups * kSimds, lane);
      while (true) {
        ring.await_filled();
        const TilePlace place = ring.signals().place;
        if (place.expert < 0) return;
        run_shortest<kRowStep>(job, place, ring);
      }
    }
  }

  // A shorter product takes less time. Each height takes time to compile, and an expert's rows are
  // shared evenly, so a tall tile has few heights in its lower half.
  template <int Count, typename P, typename Stages>
  MOE_FUNC static void run_shortest(const Job<P>& job, TilePlace place, Stages& ring) {
    if constexpr (Rows > 96 && Count <= Rows / 2 && Count % 48 != 0) {
      run_shortest<Count + kRowStep>(job, place, ring);
    } else {
      if constexpr (Count < Rows) {
        if (place.rows > Count) return run_shortest<Count + kRowStep>(job, place, ring);
      }
      float sums[Count / 2] = {};
      multiply<Count>(job.tile(place), ring, sums);
      if (gather_ways<Count, Stages>(sums)) store<Count>(job, place, sums);
    }
  }

  template <int Count, typename P, typename Stages>
  MOE_FUNC static void multiply(const Tile<P>& tile, Stages& ring, float (&sums)[Count / 2]) {
    constexpr int kDepth = Stages::kDepth;
    const uint index = hopper::thread_index() / 4 % (Lines / 2);
    const uint way = Ways == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / (2 * Lines), 0);
    constexpr int kSlice = kDepth / Ways;
    constexpr bool kLifts = kCanLift<X, typename P::Gate> && kCanLift<X, typename P::Up>;

    hopper::pin(sums);
    __builtin_assume(tile.inner > 0);
#pragma unroll 1
    for (int first_k = 0; first_k < tile.inner; first_k += kDepth) {
      ring.await_filled();
      hopper::publish_copies();
      ring.enter_step(first_k);
      // Odd cases get a short loop of their own, which keeps branches out of the usual one.
      const int begin = first_k + way * kSlice;
      const bool is_whole = !Ragged || begin + kSlice <= tile.inner;
      if (!is_whole || !add_slice<Count, kSlice, kLifts>(tile, ring, index, begin, sums)) {
#pragma unroll 1
        for (int k = begin; k < min(begin + kSlice, tile.inner); k += 64) {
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
    constexpr int kDepth = Stages::kDepth;
    static_assert(Slice % 64 == 0, "whole blocks of x");
    const LineReader<WgmmaEngine, typename P::Gate, kDepth, Stages::kSpan, Slice, Lifts> first(
        first_side(tile), index, ring.codes(), ring.scales(), first_k);
    const LineReader<WgmmaEngine, typename P::Up, kDepth, Stages::kSpan, Slice, Lifts> second(
        second_side(tile), index, ring.codes() + Stages::FirstCodes::kBytes,
        ring.scales() + Stages::FirstScales::kBytes, first_k);
    if (Lifts && hopper::any_in_warpgroup(first.has_large_scale || second.has_large_scale))
      return false;
    const uint first_block = Slice == kDepth ? 0 : first_k % kDepth / 64;
    const ulong x =
        hopper::swizzled_rows(hopper::shared_address(ring.x()) + first_block * Rows * 128);

    // Two sets of registers: one is decoded while the matrix units read the other.
    uint decoded[2][2][4];
    MOE_UNROLL
    for (int k = 0; k < Slice; k += 32) {
      auto& own = decoded[k / 32 % 2];
      first.decode(k, 0, own);
      second.decode(k, 1, own);
      const ulong own_x = x + (k / 64 * Rows * 128 + k % 64 * 2) / 16;
      hopper::pin(own);
      hopper::begin_products();
      hopper::multiply<X, Count>(sums, own[0], own_x);
      hopper::multiply<X, Count>(sums, own[1], own_x + 2);
      hopper::commit_products();
      hopper::await_products<1>();
    }
    // Other warpgroups keep the matrix units busy meanwhile.
    hopper::await_products<0>();
    return true;
  }

  // Adds the other ways' sums to the first's, in order. True for the threads that then hold them.
  template <int Count, typename Stages>
  MOE_FUNC static bool gather_ways(float (&sums)[Count / 2]) {
    if constexpr (Ways == 1) return true;
    constexpr int kPerWay = 2 * Lines;
    float* shares = reinterpret_cast<float*>(Stages::memory() + kBytes) + threadIdx.x % kPerWay;
    const int way = threadIdx.x / kPerWay;
    MOE_UNROLL
    for (int i = 0; i < Count / 2; i++) {
      if (way != 0) shares[((way - 1) * Count / 2 + i) * kPerWay] = sums[i];
    }
    hopper::meet<kMultipliers>();
    MOE_UNROLL
    for (int i = 0; i < (Ways - 1) * Count / 2; i++) {
      if (way == 0) sums[i % (Count / 2)] += shares[i * kPerWay];
    }
    hopper::meet<kMultipliers>();
    return way == 0;
  }

  // In two rows of every eight, a lane holds a gate and its up, or else two adjacent columns.
  template <int Count, typename P>
  MOE_FUNC static void store(const Job<P>& job, TilePlace place, const float (&sums)[Count / 2]) {
    using Out = typename P::Out;
    const Tile<P> tile = job.tile(place);
    const uint own_thread = hopper::thread_index();
    const int lane = own_thread % kSimdSize;
    const int column = tile.first_column + own_thread / 4 * (2 / P::kSides);

    int out_rows[ceil_div(Count, kSimdSize)];
    float factors[ceil_div(Count, kSimdSize)];
    MOE_UNROLL
    for (int row = 0; row < Count; row += kSimdSize) {
      const int slot =
          row + lane < tile.rows ? job.schedule.slot(place.first_row + row + lane) : -1;
      out_rows[row / kSimdSize] = slot;
      factors[row / kSimdSize] = slot < 0 ? 1.0f : tile.row_factor(slot);
    }
    const int last = tile.columns - 1;
    const Finish first = first_side(tile).matrix.finish(min(column, last));
    const Finish second = tile.up.finish(min(column + !P::kGated, last));

    Out* const out = hopper::kept(tile.out + column);
    MOE_UNROLL
    for (int i = 0; i < Count / 4; i++) {
      const int holder = i / 2 % 4 * 8 + lane % 4 * 2 + i % 2;
      const int row = __shfl_sync(~0u, out_rows[i / 8], holder);
      const float factor =
          Tile<P>::kHasRowFactors ? __shfl_sync(~0u, factors[i / 8], holder) : 1.0f;
      const float upper = first.of(sums[i / 2 * 4 + i % 2]) * factor;
      const float lower = second.of(sums[i / 2 * 4 + i % 2 + 2]) * factor;
      struct alignas(2 * sizeof(Out)) Pair {
        Out left, right;
      } const pair{P::template output<QuickMath>(upper, P::kGated ? lower : upper, tile.activation),
                   P::template output<QuickMath>(lower, lower, tile.activation)};
      Out* to = hopper::strided(out, row, tile.columns);
      const bool stores = row >= 0 && column <= last;
      if constexpr (!P::kGated && EvenColumns) {
        if (stores) *reinterpret_cast<Pair*>(to) = pair;
      } else {
        if (stores) to[0] = pair.left;
        if (!P::kGated && stores && column < last) to[1] = pair.right;
      }
    }
  }
};

}  // namespace moe
