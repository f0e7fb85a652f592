// The shared memory through which Hopper's copiers feed its multipliers: a ring of stages, each
// one step along K, and two buffers of scales, each a span of steps.
#pragma once

#include "cuda/streams.h"

namespace moe {

// Long enough for 32 bytes of a line's scales, which is the least that memory delivers.
template <typename F, int Depth>
constexpr int kSpanOf = F::kGroup >= 128 ? 1024
                        : 32 / sizeof(typename F::Stored) * F::kGroup < Depth
                            ? Depth
                            : 32 / sizeof(typename F::Stored) * F::kGroup;

template <typename S, typename P, int Depth>
struct Ring {
  static constexpr int kDepth = Depth;
  static constexpr int kSpan = kSpanOf<typename P::Gate, Depth> < kSpanOf<typename P::Up, Depth>
                                   ? kSpanOf<typename P::Gate, Depth>
                                   : kSpanOf<typename P::Up, Depth>;
  using FirstCodes = CodeStream<S, typename P::Gate, Depth>;
  using SecondCodes = CodeStream<S, typename P::Up, Depth>;
  using FirstScales = ScaleStream<S, typename P::Gate, kSpan>;
  using SecondScales = ScaleStream<S, typename P::Up, kSpan>;
  using Rows = RowStream<S, Depth>;

  struct Signals {
    TilePlace place;
    hopper::Barrier filled;
    hopper::Barrier emptied;
  };

  static constexpr int kCodeBytes = FirstCodes::kBytes + SecondCodes::kBytes;
  static constexpr int kScaleBytes = FirstScales::kBytes + SecondScales::kBytes;
  static constexpr int kStages =
      (S::kBytes - 2 * kScaleBytes) / int(Rows::kBytes + kCodeBytes + sizeof(Signals));
  static constexpr int kCodesAt = kStages * Rows::kBytes;
  static constexpr int kScalesAt = kCodesAt + kStages * kCodeBytes;
  static constexpr int kSignalsAt = kScalesAt + 2 * kScaleBytes;

  uint stage = 0;
  uint lap = 0;
  uint buffer = 0;

  MOE_FUNC static auto first_side(const Tile<P>& tile) {
    if constexpr (P::kGated) {
      return Side<typename P::Gate, 1>{tile.gate, tile.first_column};
    } else {
      return Side<typename P::Up, 2>{tile.up, tile.first_column};
    }
  }
  MOE_FUNC static auto second_side(const Tile<P>& tile) {
    return Side<typename P::Up, 2 / P::kSides>{tile.up, tile.first_column + !P::kGated};
  }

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
      signals_of(stage).filled.expect(S::kCopiers + 1);
      signals_of(stage).emptied.expect(S::kMultipliers / kSimdSize);
    }
    __syncthreads();
  }

  MOE_FUNC void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }

  MOE_FUNC bool begins_span(int first_k) {
    const bool begins = uint(first_k) % kSpan == 0;
    buffer ^= begins;
    return begins;
  }

  // For the multipliers.

  MOE_FUNC void await_filled() const { signals().filled.await(lap); }

  MOE_FUNC void release() {
    signals().emptied.arrive_if(threadIdx.x % kSimdSize == 0);
    advance();
  }

  // For the copiers.

  // Waits for the release of the step that lies `steps` behind, up to a whole lap.
  MOE_FUNC void await_released(uint steps) const {
    const bool wraps = stage < steps;
    signals_of(stage + (wraps ? kStages : 0) - steps).emptied.await(lap ^ wraps);
  }

  MOE_FUNC void hand_over(TilePlace place, uint copier) {
    signals().filled.arrive_after_copies();
    if (copier == 0) signals().place = place;
    signals().filled.arrive_if(copier == 0);
    advance();
  }

  MOE_FUNC void feed_tile(const Job<P>& job, TilePlace place, const Rows& rows, uint copier) {
    const Tile<P> tile = job.tile(place);
    const FirstCodes first(first_side(tile), copier);
    const SecondCodes second(second_side(tile), copier);

#pragma unroll 1
    for (int first_k = 0; first_k < tile.inner; first_k += Depth) {
      await_released(kStages);
      const uint own_codes = hopper::shared_address(codes());
      first.copy(first_k, own_codes);
      second.copy(first_k, own_codes + FirstCodes::kBytes);
      if (begins_span(first_k)) {
        // The buffer was last read just before the previous span, which may have been short.
        const int previous = first_k != 0 ? kSpan : uint(tile.inner - 1) % kSpan + 1;
        await_released(min(kStages, ceil_div(previous, Depth) + 1));
        const uint own_scales = hopper::shared_address(scales());
        FirstScales::copy(first_side(tile), copier, first_k, own_scales);
        SecondScales::copy(second_side(tile), copier, first_k, own_scales + FirstScales::kBytes);
      }
      rows.copy(job.x, tile.inner, first_k, hopper::shared_address(x()));
      hand_over(place, copier);
    }
  }

  // Feeds every `groups`-th tile, and then an empty one that ends the multipliers' work.
  MOE_FUNC void feed(const Job<P>& job, uint groups, uint copier) {
    constexpr int kColumns = S::kLines / P::kSides;
    const long tiles = job.schedule.template positions<kColumns>(job.p.columns);
    for (long first = blockIdx.x; first < tiles; first += kSimdSize * groups) {
      // Finding a tile takes a trip to memory, so each lane finds one of those to come.
      const TilePlace own = job.schedule.template place<S::kRows, S::kRowStep, kColumns>(
          first + copier % kSimdSize * groups, job.p.columns);
      uint waiting = lanes_where(own.expert >= 0);
      const auto next = [&] {
        const auto field = [&](int value) { return __shfl_sync(~0u, value, __ffs(waiting) - 1); };
        return TilePlace{field(own.expert), field(own.first_row),
                         waiting != 0 ? field(own.rows) : 0, field(own.first_column)};
      };
      // A tile's rows take a second trip, which starts a tile ahead.
      for (auto found = Rows::look_up(job.schedule, next(), copier); waiting != 0;) {
        const TilePlace place = next();
        const Rows rows(job.schedule.slots, found, place.rows, copier);
        waiting &= waiting - 1;
        found = Rows::look_up(job.schedule, next(), copier);
        feed_tile(job, place, rows, copier);
      }
    }
    await_released(kStages);
    hand_over({-1}, copier);
    hopper::await_copies();
  }
};

}  // namespace moe
