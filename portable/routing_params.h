// What the routing kernels learn at run time.
#pragma once

#include "portable/minifloat.h"
#include "portable/slots.h"

namespace moe {

// Threads of a sorting threadgroup, and so the experts that it can take at a time.
MOE_CONSTANT int kSortThreads = 256;

struct SortParams {
  SlotParams slots;
  int slots_per_token;
  int block;     // Each expert's rows are padded to a multiple of this.
  int capacity;  // Most slots that an expert keeps.
  int max_rows;  // Most slots kept in all.
  int rows;      // P.
  int filler;    // What row_to_slot holds where there is no slot.
  int chunk;     // Slots per threadgroup: a multiple of kSortThreads.
  int chunks;
  int counted;  // Whether a first launch has counted each chunk's slots.
};

MOE_CONSTANT int kRowThreads = 128;
MOE_CONSTANT int kWordsPerThread = 4;

// out[r] = x[table[r]], or zeros
struct PermuteParams {
  int rows;
  int sources;
  int row_bytes;
  int span;  // Words of a row that the GPU copies from all rows before it takes the next ones.
};

// y[t] = the sum over kept slots s of token t of weights[s] * rows[slot_to_row[s]]
struct UnpermuteParams {
  int tokens;
  int slots_per_token;
  int rows;
  int columns;
  // With experts, slot s has row s, and the table holds the ids that say which slots are kept.
  int experts;
  int id_words;
  int map_size;
  Element weight_type;
};

// The row of a slot, or -1 if it is dropped. A table that the caller made may hold anything.
MOE_FUNC int row_of_slot(const MOE_DEVICE uint32_t* table, const MOE_DEVICE uint32_t* expert_map,
                         int slot, UnpermuteParams p) {
  const int id = mapped_id(table, p.id_words, slot, expert_map, p.map_size,
                           p.experts != 0 ? p.experts : p.rows);
  return p.experts != 0 && id >= 0 ? slot : id;
}

}  // namespace moe
