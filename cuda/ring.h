// The shared memory through which Hopper's producers feed its consumers: a ring of stages, each
// one step along K, and two buffers of scales, each a span of steps.
#pragma once

#include "cuda/streams.h"

namespace moe {

template <typename S, typename WeightStreams, typename RowsOfX, int Bytes>
struct Ring {
  using Weights = WeightStreams;
  using Rows = RowsOfX;
  static constexpr int kBK = Weights::kBK;

  struct Signals {
    TilePlace place;
    hopper::Barrier filled;
    hopper::Barrier emptied;
  };

  static constexpr int kCodeBytes = Weights::kCodeBytes;
  static constexpr int kScaleBytes = Weights::kScaleBytes;
  static constexpr int kStages =
      (Bytes - 2 * kScaleBytes) / int(Rows::kBytes + kCodeBytes + sizeof(Signals));
  static constexpr int kCodesAt = kStages * Rows::kBytes;
  static constexpr int kScalesAt = kCodesAt + kStages * kCodeBytes;
  static constexpr int kSignalsAt = kScalesAt + 2 * kScaleBytes;

  uint stage = 0;
  uint lap = 0;
  uint buffer = 0;

  // Swizzling needs this alignment, which memory has when a kernel declares no other.
  MOE_FUNC static uchar* memory() {
    extern __shared__ __align__(1024) uchar dynamic_memory[];
    return dynamic_memory;
  }
  MOE_FUNC uchar* x() const { return memory() + stage * Rows::kBytes; }
  MOE_FUNC uchar* codes() const { return memory() + kCodesAt + stage * kCodeBytes; }
  MOE_FUNC uchar* scales() const { return memory() + kScalesAt + buffer * kScaleBytes; }
  MOE_FUNC static Signals& signals_of(uint stage) {
    return reinterpret_cast<Signals*>(memory() + kSignalsAt)[stage];
  }
  MOE_FUNC Signals& signals() const { return signals_of(stage); }

  MOE_FUNC static void open() {
    for (uint stage = threadIdx.x; stage < kStages; stage += blockDim.x) {
      signals_of(stage).filled.expect(S::kProducers + (Rows::kIsCopied ? 1 : S::kProducers));
      signals_of(stage).emptied.expect(S::kConsumers);
    }
    __syncthreads();
  }

  MOE_FUNC void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }

  // Turns to the other buffer of scales if the step begins a span, and says whether it did.
  MOE_FUNC bool enter_step(int first_k) {
    const bool begins = uint(first_k) % Weights::kSpan == 0;
    buffer ^= begins;
    return begins;
  }

  // For the consumers.

  MOE_FUNC void await_filled() const { signals().filled.await(lap); }

  // Describes this stage's x to the matrix units, from the start of a block on.
  MOE_FUNC ulong rows_from(uint k) const {
    return hopper::swizzled_rows(hopper::shared_address(x()) + k / Rows::kDepth * S::kBM * 128);
  }

  MOE_FUNC void release() {
    signals().emptied.arrive();
    advance();
  }

  // For the producers.

  // Waits for the release of the step that lies `steps` behind, up to a whole lap.
  MOE_FUNC void await_released(uint steps) const {
    const bool wraps = stage < steps;
    signals_of(stage + (wraps ? kStages : 0) - steps).emptied.await(lap ^ wraps);
  }

  MOE_FUNC void hand_over(TilePlace place, uint producer) {
    signals().filled.arrive_after_copies();
    if (producer == 0) signals().place = place;
    signals().filled.arrive(producer == 0 || !Rows::kIsCopied);
    advance();
  }
};

}  // namespace moe
