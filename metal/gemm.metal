// The matmul for many tokens: tiles of one expert's rows, read through the routing table. Only
// the loop over K belongs to one chip.
#include "metal/matmul/job.h"
#include "metal/matmul/operands.h"

namespace moe {

template <typename P, typename Loop>
[[kernel]] void gemm(MOE_MATMUL_OPERANDS(typename P::X), const device RowTile* table [[buffer(18)]],
                     const device uchar* row_scales [[buffer(19)]],
                     device typename P::Out* out [[buffer(20)]],
                     const constant GemmParams& params [[buffer(21)]],
                     uint3 group [[threadgroup_position_in_grid]],
                     uint simd [[simdgroup_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]]) {
  constexpr int kBM = Loop::kBM;
  MOE_THREADGROUP_VARIABLE uint4 staged[Loop::kStagedVectors];
  MOE_THREADGROUP_VARIABLE int x_rows[kBM];
  MOE_THREADGROUP_VARIABLE int slots[kBM];

  const MatmulParams p = params.matmul;
  const Schedule schedule{Slots{ids, source_ids, expert_map, p.slots}, table, params.row_tiles,
                          params.segment, params.band};
  const Job<P> job{
      x, out, row_scales, schedule, MOE_PROJECTION(up, p), MOE_PROJECTION(gate, p), MOE_ADAPTERS(p),
      p};
  if constexpr (Loop::kIsPersistent) {
    Loop::run(job, int(simd), int(lane));
  } else {
    constexpr int kSimds = Loop::kThreads / kSimdSize;
    const long position = flat_position(group);
    // The cap keeps the slots' numbers within an int.
    const int sweepers = min(params.row_tiles, 4096);
    if (position < sweepers) {
      job.zero_dropped_slots(int(position) * kSimds + int(simd), sweepers * kSimds, int(lane));
    }
    const Quotient split = divided(position, params.parts);
    const TilePlace place =
        schedule.template place<kBM, Loop::kRowStep, Loop::kBN / P::kProjections>(
            split.whole, p.N, params.parts, split.rest);
    if (place.rows <= 0) return;

    for (int row = int(simd * kSimdSize + lane); row < kBM; row += Loop::kThreads) {
      const int slot = schedule.slot(place.first_row + min(row, place.rows - 1));
      slots[row] = slot;
      x_rows[row] = schedule.slots.x_row(slot);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const Tile<P> tile = job.tile(place, x_rows, slots);
    Loop::run(tile, staged, int(simd), int(lane));
  }
}

}  // namespace moe
