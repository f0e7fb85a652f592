// The producers' work on Hopper: to walk the threadgroup's tiles, and fill the ring for each.
#pragma once

#include "cuda/ring.h"

namespace moe {

template <typename Stages, typename P>
MOE_FUNC void produce_tile(Stages& ring, const Job<P>& job, TilePlace place,
                           const typename Stages::Rows& rows, uint producer) {
  const Tile<P> tile = job.tile(place);
  const typename Stages::Weights weights(tile, producer);
#pragma unroll 1
  for (int first_k = 0; first_k < tile.K; first_k += Stages::kBK) {
    ring.await_released(Stages::kStages);
    weights.copy(tile, ring, first_k);
    rows.copy(job, first_k, hopper::shared_address(ring.x()));
    ring.hand_over(place, producer);
  }
}

// Feeds every `groups`-th tile, and then an empty one that ends the consumers' work.
template <typename S, typename Stages, typename P>
MOE_FUNC void produce(Stages& ring, const Job<P>& job, uint groups, uint producer) {
  using XRows = typename Stages::Rows;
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
