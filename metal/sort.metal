// A stable counting sort of slots by expert. Each threadgroup places one chunk of the slots, and
// works out for itself where every expert starts, so that none has to wait for another.
#include "metal/common.h"
#include "metal/sort/tables.h"

namespace moe {

MOE_CONSTANT int kSortSimds = kSortThreads / kSimdSize;

MOE_FUNC int counter_value(threadgroup atomic_int* counter) {
  return atomic_load_explicit(counter, memory_order_relaxed);
}

MOE_FUNC void set_counter(threadgroup atomic_int* counter, int value) {
  atomic_store_explicit(counter, value, memory_order_relaxed);
}

// How slots are split among rows of counters: one for each `size` of the slots from `first` on,
// and then one for those before all these parts and one for those after.
struct Parts {
  int first;
  int size;

  MOE_FUNC int row_of(int slot) const thread {
    if (slot < first) return kSortSimds;
    const int part = int(uint(slot - first) / uint(size));
    return part < kSortSimds ? part : kSortSimds + 1;
  }
};

// Counts the slots in [first, last) whose expert lies in the window.
MOE_FUNC void count_slots(Slots slots, int first, int last, Parts parts, int window,
                          int thread_index, threadgroup atomic_int* counters) {
  // Loading a batch before counting it keeps several loads in flight.
  constexpr int kBatch = 4;
  for (int slot = first + thread_index; slot < last; slot += kBatch * kSortThreads) {
    int keys[kBatch];
    MOE_UNROLL
    for (int i = 0; i < kBatch; i++) {
      const int own = slot + i * kSortThreads;
      keys[i] = (own < last ? slots.expert(own) : -1) - window;
    }
    MOE_UNROLL
    for (int i = 0; i < kBatch; i++) {
      if (uint(keys[i]) >= uint(kSortThreads)) continue;
      const int row = parts.row_of(slot + i * kSortThreads);
      atomic_fetch_add_explicit(counters + (row * kSortThreads + keys[i]), 1, memory_order_relaxed);
    }
  }
}

// The sum of `value` over all earlier threads, plus `carried`, which then grows by the total.
MOE_FUNC int running_sum(int value, thread int& carried, threadgroup int* simd_totals, uint simd,
                         uint lane) {
  int before = simd_prefix_exclusive_sum(value);
  if (lane == kSimdSize - 1) simd_totals[simd] = before + value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  before += carried;
  MOE_UNROLL
  for (int s = 0; s < kSortSimds; s++) {
    if (s < int(simd)) before += simd_totals[s];
    carried += simd_totals[s];
  }
  return before;
}

// The lanes that take part and have this lane's key, which is below kSortThreads.
MOE_FUNC uint lanes_with(int key, bool takes_part) {
  uint lanes = lanes_where(takes_part);
  MOE_UNROLL
  for (int bit = 1; bit < kSortThreads; bit *= 2) {
    const uint set = lanes_where((key & bit) != 0);
    lanes &= (key & bit) != 0 ? set : ~set;
  }
  return lanes;
}

// Writes chunk_counts[chunk][expert], for inputs too long for every threadgroup to count them all.
template <int Threads>
[[kernel]] void count_experts(
    const device uchar* unread_x [[buffer(0)]], const device uint* ids [[buffer(1)]],
    const device uint* source_ids [[buffer(2)]], const device uint* expert_map [[buffer(3)]],
    device int* chunk_counts [[buffer(4)]], const constant SortParams& params [[buffer(5)]],
    uint3 group [[threadgroup_position_in_grid]], uint simd [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  MOE_THREADGROUP_VARIABLE atomic_int counters[Threads];
  const SortParams p = params;
  const Slots slots{ids, source_ids, expert_map, p.slots};
  const int thread_index = int(simd * kSimdSize + lane);
  const int first = int(group.x) * p.chunk;
  const int last = first + min(p.chunk, p.slots.count - first);

  for (int window = 0; window < p.slots.experts; window += Threads) {
    set_counter(counters + thread_index, 0);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    count_slots(slots, first, last, Parts{first, p.chunk}, window, thread_index, counters);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const int expert = window + thread_index;
    if (expert < p.slots.experts) {
      chunk_counts[int(group.x) * p.slots.experts + expert] =
          counter_value(counters + thread_index);
    }
  }
}

// A thread looks after one expert of each window, and a SIMD group one part of the chunk.
template <typename Table>
MOE_FUNC void sort_chunk(Slots slots, const device int* chunk_counts, Table table,
                         threadgroup atomic_int* counters, threadgroup ExpertRows* layout,
                         threadgroup int* simd_totals, uint group, uint simd, uint lane) {
  const SortParams p = table.p;
  threadgroup atomic_int* own = counters + simd * kSortThreads;
  threadgroup atomic_int* earlier = counters + kSortSimds * kSortThreads;
  threadgroup atomic_int* later = earlier + kSortThreads;

  const int thread_index = int(simd * kSimdSize + lane);
  const int chunk = int(group);
  const int first = chunk * p.chunk;
  const int last = first + min(p.chunk, p.slots.count - first);
  const int own_first = min(last, first + int(simd) * (p.chunk / kSortSimds));
  const int own_last = min(last, own_first + p.chunk / kSortSimds);

  int slots_before = 0;
  int rows_before = 0;
  for (int window = 0; window < p.slots.experts; window += kSortThreads) {
    // Count.
    MOE_UNROLL
    for (int s = 0; s < kSortSimds + 2; s++)
      set_counter(counters + s * kSortThreads + thread_index, 0);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    count_slots(slots, p.counted != 0 ? first : 0, p.counted != 0 ? last : p.slots.count,
                Parts{first, p.chunk / kSortSimds}, window, thread_index, counters);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Turn each SIMD group's count into the rank, within the expert, of its first slot.
    const int expert = window + thread_index;
    int total = counter_value(earlier + thread_index);
    int after = counter_value(later + thread_index);
    if (p.counted != 0 && expert < p.slots.experts) {
      // A batch of loads is in flight at once.
      constexpr int kBatch = 16;
      for (int first_chunk = 0; first_chunk < p.chunks; first_chunk += kBatch) {
        int counts[kBatch];
        MOE_UNROLL
        for (int i = 0; i < kBatch; i++) {
          counts[i] = chunk_counts[min(first_chunk + i, p.chunks - 1) * p.slots.experts + expert];
        }
        MOE_UNROLL
        for (int i = 0; i < kBatch; i++) {
          const int other = first_chunk + i;
          total += other < chunk ? counts[i] : 0;
          after += other > chunk && other < p.chunks ? counts[i] : 0;
        }
      }
    }
    MOE_UNROLL
    for (int s = 0; s < kSortSimds; s++) {
      const int count = counter_value(counters + s * kSortThreads + thread_index);
      set_counter(counters + s * kSortThreads + thread_index, total);
      total += count;
    }

    // Apply the limits, and lay the experts out.
    const int wanted = min(total + after, p.capacity);
    const int start = running_sum(wanted, slots_before, simd_totals, simd, lane);
    const int kept = max(0, min(wanted, p.max_rows - start));
    const int padded = ceil_div(kept, p.block) * p.block;
    const ExpertRows rows{running_sum(padded, rows_before, simd_totals + kSortSimds, simd, lane),
                          start, kept};
    layout[thread_index] = rows;
    if (expert < p.slots.experts) table.lay_out(expert, rows, padded, chunk);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Place 32 slots at a time, in order.
    for (int batch = own_first; batch < own_last; batch += kSimdSize) {
      const int slot = batch + int(lane);
      const int slot_expert = slot < own_last ? slots.expert(slot) : -1;
      const int key = slot_expert - window;
      const bool in_window = uint(key) < uint(kSortThreads);
      const uint peers = lanes_with(key, in_window);
      const int rank =
          in_window ? counter_value(own + key) + int(popcount(peers & ((1u << lane) - 1))) : 0;
      simdgroup_barrier(mem_flags::mem_threadgroup);
      if (in_window && (peers >> lane) == 1) set_counter(own + key, rank + 1);
      simdgroup_barrier(mem_flags::mem_threadgroup);

      if (in_window && rank < layout[key].count) {
        table.place(slot, slot_expert, layout[key], rank);
      } else if (in_window || (window == 0 && slot_expert < 0 && slot < own_last)) {
        table.drop(slot);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  table.finish(ExpertRows{rows_before, slots_before, 0}, uint(chunk * kSortThreads + thread_index),
               uint(p.chunks * kSortThreads));
}

template <int Threads>
[[kernel]] void sort_experts(
    const device uchar* unread_x [[buffer(0)]], const device uint* ids [[buffer(1)]],
    const device uint* source_ids [[buffer(2)]], const device uint* expert_map [[buffer(3)]],
    const device int* chunk_counts [[buffer(4)]], device int* row_to_token [[buffer(5)]],
    device int* row_to_slot [[buffer(6)]], device int* slot_to_row [[buffer(7)]],
    device int* offsets [[buffer(8)]], device int* counts [[buffer(9)]],
    device int* block_experts [[buffer(10)]], const constant SortParams& params [[buffer(11)]],
    uint3 group [[threadgroup_position_in_grid]], uint simd [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  MOE_THREADGROUP_VARIABLE atomic_int counters[(kSortSimds + 2) * Threads];
  MOE_THREADGROUP_VARIABLE ExpertRows layout[Threads];
  MOE_THREADGROUP_VARIABLE int simd_totals[2 * kSortSimds];
  const SortParams p = params;
  const RoutingTable table{
      row_to_token, row_to_slot, slot_to_row, offsets, counts, block_experts, p};
  sort_chunk(Slots{ids, source_ids, expert_map, p.slots}, chunk_counts, table, counters, layout,
             simd_totals, group.x, simd, lane);
}

template <int Threads>
[[kernel]] void sort_for_tiles(
    const device uchar* unread_x [[buffer(0)]], const device uint* ids [[buffer(1)]],
    const device uint* source_ids [[buffer(2)]], const device uint* expert_map [[buffer(3)]],
    const device int* chunk_counts [[buffer(4)]], device RowTile* tiles [[buffer(5)]],
    const constant SortParams& params [[buffer(6)]], uint3 group [[threadgroup_position_in_grid]],
    uint simd [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  MOE_THREADGROUP_VARIABLE atomic_int counters[(kSortSimds + 2) * Threads];
  MOE_THREADGROUP_VARIABLE ExpertRows layout[Threads];
  MOE_THREADGROUP_VARIABLE int simd_totals[2 * kSortSimds];
  const SortParams p = params;
  const TileTable table{tiles, reinterpret_cast<device int*>(tiles + p.rows / p.block), p};
  sort_chunk(Slots{ids, source_ids, expert_map, p.slots}, chunk_counts, table, counters, layout,
             simd_totals, group.x, simd, lane);
}

}  // namespace moe
