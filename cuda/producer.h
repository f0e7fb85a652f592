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
    rows.copy(job.x, P::row_length(tile.K), first_k, hopper::shared_address(ring.x()));
    ring.hand_over(place, producer);
  }
}

// Threadgroups take tiles in turn, and a tall one takes longer. They end together only if the tall
// ones come first, and then the others.
template <int BM>
struct TallFirst {
  // With more tiles, their heights even out.
  static constexpr int kMostTiles = kSimdSize * kSimdSize;

  int batches = 0;
  uint tall = 0;  // A bit for each of the lane's own batch of 32 row tiles.

  MOE_FUNC TallFirst(const Schedule& schedule, uint lane) {
    if (BM <= 32 || schedule.segment != 0 || schedule.band != 1 || schedule.row_tiles > kMostTiles)
      return;
    batches = ceil_div(schedule.row_tiles, kSimdSize);
    for (int first = 0; first < batches; first += 8) {
      int rows[8];
      MOE_UNROLL
      for (int i = 0; i < 8; i++) {
        const int tile = (first + i) * kSimdSize + lane;
        rows[i] = tile < schedule.row_tiles ? schedule.table[tile].rows : 0;
      }
      MOE_UNROLL
      for (int i = 0; i < 8; i++) {
        const uint bits = lanes_where(rows[i] > BM / 2);
        if (lane == first + i) tall = bits;
      }
    }
  }

  MOE_FUNC long position(long turn, int across) const {
    if (batches == 0) return turn;
    const Quotient down = divided(turn, across);
    const int talls = __reduce_add_sync(~0u, __popc(tall));
    const bool is_tall = down.whole < talls;
    int rank = down.whole - (is_tall ? 0 : talls), batch = 0;
    uint alike = 0;
    for (int other = 0; other < batches; other++) {
      const uint bits = __shfl_sync(~0u, tall, other) ^ (is_tall ? 0 : ~0u);
      if (alike != 0) continue;
      if (rank < __popc(bits)) {
        alike = bits, batch = other;
      } else {
        rank -= __popc(bits);
      }
    }
    return alike == 0 ? turn
                      : long(batch * kSimdSize + __fns(alike, 0, rank + 1)) * across + down.rest;
  }
};

// Feeds every `groups`-th tile, and then an empty one that ends the consumers' work.
template <typename S, typename Stages, typename P>
MOE_FUNC void produce(Stages& ring, const Job<P>& job, uint groups, uint producer) {
  using XRows = typename Stages::Rows;
  constexpr int kColumns = S::kBN / P::kProjections;
  const long tiles = job.schedule.template positions<kColumns>(job.p.N);
  const TallFirst<S::kBM> order(job.schedule, producer % kSimdSize);
  for (long first = blockIdx.x; first < tiles; first += kSimdSize * groups) {
    // Finding a tile takes a trip to memory, so each lane finds one of those to come.
    const TilePlace own = job.schedule.template place<S::kBM, S::kRowStep, kColumns>(
        order.position(first + producer % kSimdSize * groups, ceil_div(job.p.N, kColumns)),
        job.p.N);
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
