// Which kernel runs, and how its work is divided: pure functions of the problem.
#pragma once

#include <cstdint>
#include <vector>

#include "csrc/engine.h"
#include "csrc/format.h"

namespace moe {

struct Problem {
  EngineKind engine;
  int64_t slots;
  int segment;  // Consecutive slots that share an expert whatever the ids.
  int experts;
  int slots_per_token;  // A token's slots have different experts, so one token shares no weights.
  int64_t weights;      // Of one expert, in all the op's matmuls.
  int w_rows;           // Weight rows per expert, in the op's first matmul.
  bool is_float32;
  bool transpose;
  bool allows_tf32;
  bool has_wgmma;
};

Plan choose_plan(const Problem& problem);

// Every tile that suits the problem's engine and types, whatever its size. The chooser picks among
// these, and so may a tuner.
std::vector<Tile> candidate_tiles(const Problem& problem);

bool choose_counts_first(int64_t slots);

// Slots per threadgroup of the sort.
int choose_sort_chunk(int slots, int experts, bool counts_first);

// Bytes of each row that permute copies in one pass over the rows.
int choose_copy_span(int sources, int rows, int row_bytes);

struct Split {
  int split_slots;
  int split_k;
};

// How the SIMD groups of a direct kernel share one of its `groups` threadgroups.
Split choose_split(const MatmulParams& p, const Format& format, bool transpose, int64_t groups);

int choose_band(int rows_per_expert, const Tile& tile);

// Threadgroups that a launch of so many tiles takes.
int64_t choose_groups(const Tile& tile, int64_t tiles);

int hopper_threads(const Tile& tile);

int hopper_shared_bytes(const Tile& tile);

}  // namespace moe
