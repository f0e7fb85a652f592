// The producers' work on Hopper: to walk the threadgroup's tiles, and fill the ring for each.
#pragma once

#include "cuda/ring.h"

namespace moe {

template <typename S, typename P, int BK>
MOE_FUNC void produce_tile(Ring<S, P, BK>& ring, const Job<P>& job, TilePlace place,
                           const RowStream<S, BK>& rows, uint producer) {
  using R = Ring<S, P, BK>;
  const Tile<P> tile = job.tile(place);
  const typename R::FirstCodes first(first_half(tile), producer);
  const typename R::SecondCodes second(second_half(tile), producer);
#pragma unroll 1
  for (int first_k = 0; first_k < tile.K; first_k += BK) {
    ring.await_released(R::kStages);
    const uint codes = hopper::shared_address(ring.codes());
    first.copy(first_k, codes);
    second.copy(first_k, codes + R::FirstCodes::kBytes);
    if (ring.enter_step(first_k)) {
      // The buffer was last read just before the previous span, which may have been short.
      const int previous = first_k != 0 ? R::kSpan : uint(tile.K - 1) % R::kSpan + 1;
      ring.await_released(min(R::kStages, ceil_div(previous, BK) + 1));
      const uint scales = hopper::shared_address(ring.scales());
      R::FirstScales::copy(first_half(tile), producer, first_k, scales);
      R::SecondScales::copy(second_half(tile), producer, first_k, scales + R::FirstScales::kBytes);
    }
    rows.copy(job.x, tile.K, first_k, hopper::shared_address(ring.x()));
    ring.hand_over(place, producer);
  }
}

// Feeds every `groups`-th tile, and then an empty one that ends the consumers' work.
template <typename S, typename P, int BK>
MOE_FUNC void produce(Ring<S, P, BK>& ring, const Job<P>& job, uint groups, uint producer) {
  using XRows = RowStream<S, BK>;
  constexpr int kColumns = S::kBN / P::kProjections;
  const long tiles = job.schedule.template positions<kColumns>(job.p.N);
  for (long first = blockIdx.x; first < tiles; first += kSimdSize * groups) {
    // Finding a tile takes a trip to memory, so each lane finds one of those to come.
    const TilePlace own = job.schedule.template place<S::kBM, S::kRowStep, kColumns>(
        first + producer % kSimdSize * groups, job.p.N);
    uint waiting = lanes_where(own.expert >= 0);
    const auto next = [&] {
      const auto field = [&](int value) { return __shfl_sync(~0u, value, __ffs(waiting) - 1); };
      return TilePlace{field(own.expert), field(own.first_row), waiting != 0 ? field(own.rows) : 0,
                       field(own.first_column)};
    };
    // A tile's rows take a second trip, which starts a tile ahead.
    for (auto found = XRows::look_up(job.schedule, next(), producer); waiting != 0;) {
      const TilePlace place = next();
      const XRows rows(job.schedule.slots, found, place.rows, producer);
      waiting &= waiting - 1;
      found = XRows::look_up(job.schedule, next(), producer);
      produce_tile(ring, job, place, rows, producer);
    }
  }
  ring.await_released(ring.kStages);
  ring.hand_over({-1}, producer);
  hopper::await_copies();
}

}  // namespace moe
