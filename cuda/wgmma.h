// The loop for Hopper. Packed codes and rows of x stream through shared memory, and weights
// are decoded into registers. The weights are wgmma's tall operand, so a tile can be as few as
// eight rows of x. Threadgroups are persistent, so that one tile's copies overlap the last one's
// matmuls.
//
// What is multiplied, and how, is up to a consumer from cuda/consumers/. It has:
//   Weights<P, BK>, Rows<BK>           the streams that fill a stage
//   kSumsPerThread, kScratchBytes      the registers and the shared memory that it needs
//   consume<Count>(job, place, ring)   a tile of up to `Count` rows, from its first step to its
//   stores
#pragma once

#include "cuda/producer.h"

namespace moe {

// `RowAlignment` is the power of two, up to 16, that divides the bytes of every weight row. K is
// `Ragged` if `MostBK` does not divide it.
template <typename XType, int BM, int BN, int MostBK, int Consumers, int Producers, int Occupancy,
          int Bytes, int RowAlignment, bool Ragged, bool EvenColumns>
struct WgmmaSizes {
  using X = XType;
  static constexpr int kBM = BM;
  static constexpr int kRowStep = BM <= 16 ? 8 : 16;
  static constexpr int kBN = BN;
  static constexpr int kMostBK = MostBK;
  static constexpr int kConsumers = Consumers;
  static constexpr int kProducers = Producers;
  static constexpr int kThreads = Consumers + Producers;
  static constexpr int kOccupancy = Occupancy;
  static constexpr int kBytes = Bytes;
  static constexpr int kRowAlignment = RowAlignment;
  static constexpr bool kRagged = Ragged;
  static constexpr bool kEvenColumns = EvenColumns;
  static_assert(MostBK % 64 == 0 && Consumers % 128 == 0, "whole swizzled rows and warpgroups");
};

template <template <typename> class ConsumerOf, typename S>
struct WgmmaLoop : S {
  using Consumer = ConsumerOf<S>;
  static constexpr bool kIsPersistent = true;
  static constexpr int kStagedVectors = 1;
  // Producers hand their spare registers to the sums of a tall tile.
  static constexpr int kRegisters = 65536 / S::kOccupancy / S::kThreads / 8 * 8;
  static constexpr bool kTradesRegisters =
      S::kOccupancy == 1 && Consumer::kSumsPerThread + 48 > kRegisters;
  static constexpr int kAllRegisters = kRegisters * S::kThreads;
  static constexpr int kLeastForProducer = Consumer::kSumsPerThread > 96 ? 40 : 56;
  static constexpr int kConsumerRegisters =
      (kAllRegisters - kLeastForProducer * S::kProducers) / S::kConsumers / 8 * 8;
  // Registers go in eights, and producers keep what that leaves over.
  static constexpr int kProducerRegisters =
      (kAllRegisters - kConsumerRegisters * S::kConsumers) / S::kProducers / 8 * 8;
  static_assert(!kTradesRegisters || S::kProducers == 128, "whole warpgroups trade");

  // Deeper steps cost less, but three of them should fit.
  template <typename P, int BK = S::kMostBK>
  MOE_FUNC static auto deepest_ring() {
    using Deepest = Ring<S, typename Consumer::template Weights<P, BK>,
                         typename Consumer::template Rows<BK>, S::kBytes - Consumer::kScratchBytes>;
    if constexpr (Deepest::kStages >= (BK > 64 ? 3 : 2)) {
      return Deepest{};
    } else {
      static_assert(BK > 64, "too little shared memory for this tile");
      return deepest_ring<P, BK / 2>();
    }
  }

  template <typename P>
  MOE_FUNC static void run(const Job<P>& job, int simd, int lane) {
    // The host does not know how many multiprocessors there are, and launches for the most.
    const uint groups = min(gridDim.x, S::kOccupancy * hopper::multiprocessors());
    if (blockIdx.x >= groups) return;
    auto ring = deepest_ring<P>();
    ring.open();
    constexpr int kSimds = S::kConsumers / kSimdSize;
    if (simd >= kSimds) {
      if constexpr (kTradesRegisters) hopper::give_registers<kProducerRegisters>();
      produce<S>(ring, job, groups, threadIdx.x - S::kConsumers);
    } else {
      if constexpr (kTradesRegisters) hopper::take_registers<kConsumerRegisters>();
      job.zero_dropped_slots(blockIdx.x * kSimds + simd, groups * kSimds, lane);
      while (true) {
        ring.await_filled();
        const TilePlace place = ring.signals().place;
        if (place.expert < 0) return;
        run_shortest<S::kRowStep>(job, place, ring);
      }
    }
  }

  // A shorter matmul takes less time. Each height takes time to compile, and an expert's rows are
  // shared evenly, so a tall tile has few heights in its lower half.
  template <int Count, typename P, typename Stages>
  MOE_FUNC static void run_shortest(const Job<P>& job, TilePlace place, Stages& ring) {
    if constexpr (S::kBM > 96 && Count <= S::kBM / 2 && Count != 16 && Count % 48 != 0) {
      run_shortest<Count + S::kRowStep>(job, place, ring);
    } else {
      if constexpr (Count < S::kBM) {
        if (place.rows > Count) return run_shortest<Count + S::kRowStep>(job, place, ring);
      }
      Consumer::template consume<Count>(job, place, ring);
    }
  }
};

}  // namespace moe
