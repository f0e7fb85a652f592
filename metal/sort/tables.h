// The two tables that the sort can write: the routing ops', and the matmuls' smaller one.
#pragma once

#include "portable/routing_params.h"
#include "portable/tiles.h"

namespace moe {

// Where an expert's rows start, with and without the earlier experts' padding.
struct ExpertRows {
  int padded_start;
  int start;
  int count;
};

struct RoutingTable {
  device int* row_to_token;
  device int* row_to_slot;
  device int* slot_to_row;
  device int* offsets;
  device int* counts;
  device int* block_experts;
  SortParams p;

  // Each chunk's threadgroup calls this for each expert.
  MOE_FUNC void lay_out(int expert, ExpertRows rows, int padded, int chunk) const thread {
    if (chunk == 0) {
      offsets[expert] = rows.padded_start;
      counts[expert] = rows.count;
    }
    for (int row = rows.count + chunk; row < padded; row += p.chunks) fill(rows.padded_start + row);
  }

  MOE_FUNC void place(int slot, int expert, ExpertRows rows, int rank) const thread {
    const int row = rows.padded_start + rank;
    slot_to_row[slot] = row;
    row_to_slot[row] = slot;
    row_to_token[row] = slot / p.slots_per_token;
    if (rank % p.block == 0) block_experts[row / p.block] = expert;
  }

  MOE_FUNC void drop(int slot) const thread { slot_to_row[slot] = -1; }

  // Writes what this routing leaves unused. `turn` of `turns` threads.
  MOE_FUNC void finish(ExpertRows end, uint turn, uint turns) const thread {
    if (turn == 0) offsets[p.slots.experts] = end.padded_start;
    for (uint row = uint(end.padded_start) + turn; row < uint(p.rows); row += turns) {
      fill(int(row));
      if (row % uint(p.block) == 0) block_experts[row / uint(p.block)] = -1;
    }
  }

  MOE_FUNC void fill(int row) const thread {
    row_to_token[row] = -1;
    row_to_slot[row] = p.filler;
  }
};

// A record for each block of padded rows, and then the slots in order, with no padding.
struct TileTable {
  device RowTile* tiles;
  device int* row_to_slot;
  SortParams p;

  MOE_FUNC void lay_out(int, ExpertRows, int, int) const thread {}

  MOE_FUNC void place(int slot, int expert, ExpertRows rows, int rank) const thread {
    row_to_slot[rows.start + rank] = slot;
    const int index = int(uint(rank) / uint(p.block));
    if (rank != index * p.block) return;
    tiles[uint(rows.padded_start + rank) / uint(p.block)] =
        RowTile{expert, rows.start, rows.count, index};
  }

  MOE_FUNC void drop(int) const thread {}

  MOE_FUNC void finish(ExpertRows end, uint turn, uint turns) const thread {
    for (uint row = uint(end.start) + turn; row < uint(p.slots.count); row += turns)
      row_to_slot[row] = -1;
    const uint count = uint(p.rows) / uint(p.block);
    for (uint tile = uint(end.padded_start) / uint(p.block) + turn; tile < count; tile += turns) {
      tiles[tile] = RowTile{-1, 0, 0, 0};
    }
  }
};

}  // namespace moe
