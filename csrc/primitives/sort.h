#pragma once

#include <climits>

#include "csrc/primitives/node.h"
#include "csrc/primitives/slot_layout.h"

namespace moe {

// The arrays that say which expert, and which row of x, each slot has. All but x are dense.
struct SlotArrays {
  MaybeArray x;
  MaybeArray ids;
  MaybeArray source_ids;
  MaybeArray expert_map;
  SlotLayout layout;
  // With an adapter: each kept slot's expert among the adapters, in words as wide as those of ids.
  MaybeArray lora_ids;

  SlotParams params() const {
    return layout.params(pointer_to(x), pointer_to(ids), pointer_to(source_ids),
                         pointer_to(expert_map));
  }
};

struct SortOptions {
  int block = 1;
  int capacity = INT_MAX;
  int max_rows = INT_MAX;
  bool fills_with_slot_count = false;  // In row_to_slot, in place of -1.

  // P: room for any routing of so many slots.
  int64_t rows(int64_t slots, int64_t experts) const {
    const int64_t kept = std::min<int64_t>(slots, max_rows);
    return (kept + std::min(experts, kept) * (block - 1)) / block * block;
  }

  bool operator==(const SortOptions&) const = default;
};

// The six arrays of the routing ops. Each sort is one launch, or two if the plan counts first.
std::vector<mx::array> sort_slots(Builder& builder, const SlotArrays& slots,
                                  const SortOptions& options);

// The matmuls' table, which is a single array since each costs the host an allocation.
struct Table {
  mx::array array;
  int tile_rows;
};

inline int table_tiles(const SlotParams& slots, int tile_rows) {
  return int(SortOptions{tile_rows}.rows(slots.count, slots.experts) / tile_rows);
}

using MaybeTable = std::optional<Table>;

Table sort_for_tiles(Builder& builder, const SlotArrays& slots, int tile_rows);

}  // namespace moe
