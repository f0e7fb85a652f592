#include <algorithm>
#include <vector>

#include "csrc/cpu/routing.h"

namespace moe::cpu {

void sort_slots(const SortParams& p, const Slots& slots, const Table& table) {
  // slot_to_row holds each slot's expert until the slot has a row.
  std::fill_n(table.counts, p.slots.experts, 0);
  for (int slot = 0; slot < p.slots.count; slot++) {
    const int expert = table.slot_to_row[slot] = slots.expert(slot);
    if (expert >= 0) table.counts[expert]++;
  }

  const auto pad = [&](int first, int last) {
    std::fill(table.row_to_token + first, table.row_to_token + last, -1);
    std::fill(table.row_to_slot + first, table.row_to_slot + last, p.filler);
  };
  int room = p.max_rows;
  int row = 0;
  for (int expert = 0; expert < p.slots.experts; expert++) {
    const int kept = table.counts[expert] = std::min({table.counts[expert], p.capacity, room});
    const int blocks = kept / p.block + (kept % p.block != 0);
    table.offsets[expert] = row;
    std::fill_n(table.block_experts + row / p.block, blocks, expert);
    pad(row + kept, row + blocks * p.block);
    room -= kept;
    row += blocks * p.block;
  }
  table.offsets[p.slots.experts] = row;
  std::fill(table.block_experts + row / p.block, table.block_experts + p.rows / p.block, -1);
  pad(row, p.rows);

  std::vector<int> placed(p.slots.experts);
  for (int token = 0, slot = 0; slot < p.slots.count; token++) {
    for (const int end = std::min(slot + p.slots_per_token, p.slots.count); slot < end; slot++) {
      const int expert = table.slot_to_row[slot];
      if (expert < 0 || placed[expert] == table.counts[expert]) {
        table.slot_to_row[slot] = -1;
        continue;
      }
      const int own = table.slot_to_row[slot] = table.offsets[expert] + placed[expert]++;
      table.row_to_slot[own] = slot;
      table.row_to_token[own] = token;
    }
  }
}

}  // namespace moe::cpu
