// The copiers' work on Hopper: to walk the threadgroup's tiles, and fill the ring for each.
#pragma once

#include "cuda/ring.h"

namespace moe {

template <typename S, typename P, int Depth>
MOE_FUNC void feed_tile(Ring<S, P, Depth>& ring, const Job<P>& job, TilePlace place,
                        const RowStream<S, Depth>& rows, uint copier) {
  using R = Ring<S, P, Depth>;
  const Tile<P> tile = job.tile(place);
  const typename R::FirstCodes first(first_side(tile), copier);
  const typename R::SecondCodes second(second_side(tile), copier);
#pragma unroll 1
  for (int first_k = 0; first_k < tile.inner; first_k += Depth) {
    ring.await_released(R::kStages);
    const uint codes = hopper::shared_address(ring.codes());
    first.copy(first_k, codes);
    second.copy(first_k, codes + R::FirstCodes::kBytes);
    if (ring.enter_step(first_k)) {
      // The buffer was last read just before the previous span, which may have been short.
      const int previous = first_k != 0 ? R::kSpan : uint(tile.inner - 1) % R::kSpan + 1;
      ring.await_released(min(R::kStages, ceil_div(previous, Depth) + 1));
      const uint scales = hopper::shared_address(ring.scales());
      R::FirstScales::copy(first_side(tile), copier, first_k, scales);
      R::SecondScales::copy(second_side(tile), copier, first_k, scales + R::FirstScales::kBytes);
    }
    rows.copy(job.x, tile.inner, first_k, hopper::shared_address(ring.x()));
    ring.hand_over(place, copier);
  }
}

// Feeds every `groups`-th tile, and then an empty one that ends the multipliers' work.
template <typename S, typename P, int Depth>
MOE_FUNC void feed(Ring<S, P, Depth>& ring, const Job<P>& job, uint groups, uint copier) {
  using Rows = RowStream<S, Depth>;
  constexpr int kColumns = S::kLines / P::kSides;
  const long tiles = job.schedule.template positions<kColumns>(job.p.columns);
  for (long first = blockIdx.x; first < tiles; first += kSimdSize * groups) {
    // Finding a tile takes a trip to memory, so each lane finds one of those to come.
    const TilePlace own = job.schedule.template place<S::kRows, S::kRowStep, kColumns>(
        first + copier % kSimdSize * groups, job.p.columns);
    uint waiting = lanes_where(own.expert >= 0);
    const auto next = [&] {
      const auto field = [&](int value) { return __shfl_sync(~0u, value, __ffs(waiting) - 1); };
      return TilePlace{field(own.expert), field(own.first_row), waiting != 0 ? field(own.rows) : 0,
                       field(own.first_column)};
    };
    // A tile's rows take a second trip, which starts a tile ahead.
    for (auto found = Rows::look_up(job.schedule, next(), copier); waiting != 0;) {
      const TilePlace place = next();
      const Rows rows(job.schedule.slots, found, place.rows, copier);
      waiting &= waiting - 1;
      found = Rows::look_up(job.schedule, next(), copier);
      feed_tile(ring, job, place, rows, copier);
    }
  }
  ring.await_released(ring.kStages);
  ring.hand_over({-1}, copier);
  hopper::await_copies();
}

}  // namespace moe
