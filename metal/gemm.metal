// The matmul for many tokens: tiles of one expert's rows, read through the routing table. Only
// the loop over K belongs to the engine.
#include "metal/matmul/job.h"
#include "metal/matmul/operands.h"

namespace moe {

template <typename P, typename Engine>
[[kernel]] void gemm(MOE_MATMUL_OPERANDS(typename P::X), const device RowTile* table [[buffer(14)]],
                     const device uchar* weights [[buffer(15)]],
                     device typename P::Out* out [[buffer(16)]],
                     const constant GemmParams& params [[buffer(17)]],
                     uint3 group [[threadgroup_position_in_grid]],
                     uint simd [[simdgroup_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]]) {
  constexpr int kBM = Engine::kBM;
  MOE_THREADGROUP_VARIABLE uint4 staged[Engine::kStagedVectors];
  MOE_THREADGROUP_VARIABLE int x_rows[kBM];
  MOE_THREADGROUP_VARIABLE int out_rows[kBM];

  const MatmulParams p = params.matmul;
  const Schedule schedule{Slots{ids, source_ids, expert_map, p.slots}, table, params.row_tiles,
                          params.segment, params.band};
  const Job<P> job{x, out, weights, schedule, MOE_PROJECTION(up, p), MOE_PROJECTION(gate, p), p};
  if constexpr (Engine::kTakesManyTiles) {
    Engine::run(job, int(simd), int(lane));
  } else {
    constexpr int kSimds = Engine::kThreads / kSimdSize;
    const long position = flat_position(group);
    // The cap keeps the slots' numbers within an int.
    const int sweepers = min(params.row_tiles, 4096);
    if (position < sweepers) {
      job.zero_dropped_slots(int(position) * kSimds + int(simd), sweepers * kSimds, int(lane));
    }
    const TilePlace place =
        schedule.template place<kBM, kBM, Engine::kBN / P::kProjections>(position, p.N);
    if (place.expert < 0) return;

    for (int row = int(simd * kSimdSize + lane); row < kBM; row += Engine::kThreads) {
      const int slot = row < place.rows ? schedule.slot(place.first_row + row) : -1;
      out_rows[row] = slot;
      x_rows[row] = slot < 0 ? -1 : schedule.slots.x_row(slot);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const Tile<P> tile = job.tile(place, x_rows, out_rows);
    Engine::run(tile, staged, int(simd), int(lane));
  }
}

}  // namespace moe
