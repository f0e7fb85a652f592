// The product for many tokens: tiles of one expert's rows, read through the routing table. Only
// the loop over K belongs to the engine.
#include "metal/product/operands.h"
#include "metal/product/scheduler.h"
#include "metal/product/tile.h"

namespace moe {

// No tile holds a dropped slot, but its row must be zero. There are at least as many rows of tiles
// as slots, so each threadgroup also looks after the slots with its own rows' numbers.
template <typename Out, int Rows, int Columns, int Threads>
MOE_FUNC void zero_dropped_slots(const device int* slot_to_row, device Out* out, TilePlace place,
                                 int slots, int columns, int simd, int lane) {
  const int width = min(int(Columns), columns - place.first_column);
  for (int row = simd * kSimdSize; row < Rows; row += Threads) {
    const int first = place.row_tile * Rows + row;
    const bool own = row + lane < Rows && first + lane < slots;
    uint dropped = lanes_where(own && slot_to_row[first + lane] < 0);
    for (int slot = first; dropped != 0; slot++, dropped >>= 1) {
      if ((dropped & 1) == 0) continue;
      device Out* to = out + size_t(slot) * size_t(columns) + place.first_column;
      for (int at = lane; at < width; at += kSimdSize) to[at] = static_cast<Out>(0.0f);
    }
  }
}

template <typename P, typename Engine>
[[kernel]] void tiled(
    MOE_PRODUCT_OPERANDS(typename P::X), const device int* row_to_slot [[buffer(14)]],
    const device int* slot_to_row [[buffer(15)]], const device int* offsets [[buffer(16)]],
    const device int* counts [[buffer(17)]], const device int* block_experts [[buffer(18)]],
    const device uchar* weights [[buffer(19)]], device typename P::Out* out [[buffer(20)]],
    const constant TiledParams& params [[buffer(21)]], uint3 group [[threadgroup_position_in_grid]],
    uint simd [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  constexpr int kRows = Engine::kRows;
  constexpr int kColumns = Engine::kLines / P::kSides;
  MOE_THREADGROUP_VARIABLE uint4 staged[Engine::kStagedVectors];
  MOE_THREADGROUP_VARIABLE int x_rows[kRows];
  MOE_THREADGROUP_VARIABLE int out_rows[kRows];

  const ProductParams p = params.product;
  const int thread_index = int(simd * kSimdSize + lane);
  const Schedule schedule{offsets, counts, block_experts};
  const TilePlace place = schedule.place<kRows, kColumns>(flat_position(group), p.columns,
                                                          params.row_tiles, params.band);
  if (place.row_tile < 0) return;

  const Slots slots{ids, source_ids, expert_map, p.slots};
  for (int row = thread_index; row < kRows; row += Engine::kThreads) {
    const int slot = row_to_slot[place.row_tile * kRows + row];
    out_rows[row] = slot;
    x_rows[row] = slot < 0 ? -1 : slots.x_row(slot);
  }
  zero_dropped_slots<typename P::Out, kRows, kColumns, Engine::kThreads>(
      slot_to_row, out, place, p.slots.count, p.columns, int(simd), int(lane));
  if (place.expert < 0) return;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const Tile<P> tile{
      x,
      out,
      x_rows,
      out_rows,
      P::template matrix<typename P::Up>(MOE_PROJECTION(up, p), place.expert, p.inner, p.columns),
      P::template matrix<typename P::Gate>(MOE_PROJECTION(gate, p), place.expert, p.inner,
                                           p.columns),
      p.activation,
      place.rows,
      place.first_column,
      p.inner,
      p.columns,
      weights,
      p.weight_type};
  Engine::run(tile, staged, int(simd), int(lane));
}

}  // namespace moe
