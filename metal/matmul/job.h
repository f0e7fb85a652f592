// All that the tiles of one launch share.
#pragma once

#include "metal/matmul/scheduler.h"
#include "metal/matmul/tile.h"

namespace moe {

template <typename P>
struct Job {
  const device typename P::X* x;
  device typename P::Out* out;
  const device uchar* row_scales;
  Schedule schedule;
  Projection up;
  Projection gate;
  Adapters adapters;
  MatmulParams p;

  MOE_FUNC Tile<P> tile(TilePlace place, const threadgroup int* x_rows = nullptr,
                        const threadgroup int* slots = nullptr) const thread {
    return Tile<P>{x,
                   out,
                   x_rows,
                   slots,
                   P::matrix(up, place.expert, p.K, p.N),
                   P::matrix(gate, place.expert, p.K, p.N),
                   p.activation,
                   place.rows,
                   place.first_column,
                   p.K,
                   p.N,
                   row_scales,
                   p.row_scale_type,
                   adapters,
                   P::kHasLora ? adapters.expert(schedule.slot(place.first_row)) : 0};
  }

  // No tile holds a dropped slot, but its row must be zero. `simds` SIMD groups take turns.
  MOE_FUNC void zero_dropped_slots(int simd, int simds, int lane) const thread {
    for (int first = simd; first < p.slots.count; first += kSimdSize * simds) {
      const int own = first + lane * simds;
      uint dropped = lanes_where(own < p.slots.count && schedule.slots.expert(own) < 0);
      for (int slot = first; dropped != 0; slot += simds, dropped >>= 1) {
        if ((dropped & 1) == 0) continue;
        device typename P::Out* to = out + size_t(slot) * size_t(P::out_width(p.N));
        for (int at = lane; at < P::out_width(p.N); at += kSimdSize) {
          to[at] = static_cast<typename P::Out>(0.0f);
        }
      }
    }
  }
};

}  // namespace moe
