// Routing on the CPU. The parameter structs give the formulas.
#pragma once

#include "portable/route_params.h"
#include "portable/routing_params.h"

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

struct Router {
  const void* logits;
  Element type;
  const void* bias;
  const void* expert_scale;
  int* ids;
  float* weights;
};

void route(const RouteParams& p, const Router& router);

void permute(const PermuteParams& p, const uint8_t* x, const uint32_t* table, uint8_t* out);

// Everything but the weights has the type `type`. `table` is slot_to_row for the sum, and
// row_to_slot for its gradient.
struct RoutedRows {
  const void* rows;
  Element type;
  const uint32_t* table;
  const void* weights;
};

void unpermute(const UnpermuteParams& p, const RoutedRows& in, const uint32_t* expert_map,
               void* out, Element out_type);

void unpermute_gradient(const UnpermuteParams& p, const RoutedRows& in, const void* cotangent,
                        void* for_rows, float* for_weights);

}  // namespace moe::cpu
