// Routing on the CPU. The parameter structs give the formulas.
#pragma once

#include "metal/portable/routing_params.h"

namespace moe::cpu {

struct Table {
  int* row_to_token;
  int* row_to_slot;
  int* slot_to_row;
  int* offsets;
  int* counts;
  int* block_experts;
};

void sort_slots(const SortParams& p, const Slots& slots, const Table& table);

}  // namespace moe::cpu
