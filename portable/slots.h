// A slot is one row of work: a row of x, to be multiplied by one expert. This is the only place
// that reads ids, so it is the only place that has to distrust them.
#pragma once

#include "portable/language.h"

namespace moe {

struct SlotParams {
  int count;           // Slots in all.
  int experts;         // E.
  int rows_per_id;     // Consecutive slots that share an id: M of gather_qmm, otherwise 1.
  int id_words;        // 32-bit words per id. With 0 there are no ids, and experts take turns.
  int map_size;        // Entries in the expert map, or -1 without one.
  int sources;         // Matrices of `rows_per_id` rows in x.
  int source_words;    // 32-bit words per source id. With 0, `ids_per_source` decides.
  int ids_per_source;  // Consecutive ids that read the same source: top-k, or 1.

  // Consecutive slots that are known, without reading an id, to share an expert.
  MOE_FUNC int segment() const MOE_THREAD {
    return id_words == 0 && experts == 1 ? count : rows_per_id;
  }
};

// The id at `index` if it lies in [0, bound), else -1. A 64-bit id is checked before it narrows.
MOE_FUNC int checked_id(const MOE_DEVICE uint32_t* ids, int words, int index, int bound) {
  const size_t at = size_t(index) * size_t(words);
  if (words == 2 && ids[at + 1] != 0) return -1;
  const uint32_t id = ids[at];
  return id < uint32_t(bound) ? int(id) : -1;
}

// The same after a map of `map_size` entries, or with -1 for that size, none.
MOE_FUNC int mapped_id(const MOE_DEVICE uint32_t* ids, int words, int index,
                       const MOE_DEVICE uint32_t* map, int map_size, int bound) {
  const int id = checked_id(ids, words, index, map_size < 0 ? bound : map_size);
  return map_size < 0 || id < 0 ? id : checked_id(map, 1, id, bound);
}

struct Slots {
  const MOE_DEVICE uint32_t* ids;
  const MOE_DEVICE uint32_t* source_ids;
  const MOE_DEVICE uint32_t* expert_map;
  SlotParams p;

  // The slot's expert, or -1 if the slot is dropped.
  MOE_FUNC int expert(int slot) const MOE_THREAD {
    const int index = p.rows_per_id == 1 ? slot : slot / p.rows_per_id;
    if (p.source_words != 0 && source(index) < 0) return -1;
    if (p.id_words == 0) return index % p.experts;
    return mapped_id(ids, p.id_words, index, expert_map, p.map_size, p.experts);
  }

  // The row of x that a kept slot reads.
  MOE_FUNC int x_row(int slot) const MOE_THREAD {
    if (p.rows_per_id == 1) return source(slot);
    return source(slot / p.rows_per_id) * p.rows_per_id + slot % p.rows_per_id;
  }

  MOE_FUNC int source(int index) const MOE_THREAD {
    if (p.source_words == 0) return index / p.ids_per_source;
    return checked_id(source_ids, p.source_words, index, p.sources);
  }
};

}  // namespace moe
