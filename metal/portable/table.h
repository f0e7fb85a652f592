// The routing table, which the sort writes and the tiled kernel reads.
#pragma once

#include "metal/portable/language.h"

namespace moe {

template <typename Int>
struct TableOf {
  MOE_DEVICE Int* row_to_token;
  MOE_DEVICE Int* row_to_slot;
  MOE_DEVICE Int* slot_to_row;
  MOE_DEVICE Int* offsets;
  MOE_DEVICE Int* counts;
  MOE_DEVICE Int* block_experts;
};

// For the products the table is a single array, which costs the host less than six.
struct TableSizes {
  int rows;
  int slots;
  int experts;
  int block;

  MOE_FUNC size_t total() const MOE_THREAD {
    return 2 * size_t(rows) + size_t(slots) + size_t(2 * experts + 1 + rows / block);
  }

  template <typename Int>
  MOE_FUNC TableOf<Int> parts_of(MOE_DEVICE Int* all) const MOE_THREAD {
    MOE_DEVICE Int* slot_to_row = all + 2 * size_t(rows);
    MOE_DEVICE Int* offsets = slot_to_row + slots;
    return TableOf<Int>{
        all, all + rows, slot_to_row, offsets, offsets + experts + 1, offsets + 2 * experts + 1};
  }
};

}  // namespace moe
