// What the host and the matmul kernels must agree on about the division of work.
#pragma once

#include "portable/matmul_params.h"

namespace moe {

// The matrix-vector kernels: weight rows that one SIMD group takes, and lanes along each.
MOE_CONSTANT int kRowsPerSimd = 16;
MOE_CONSTANT int kLanesPerRow = 8;
MOE_CONSTANT int kMostGemvSimds = 8;

// Columns that a threadgroup takes when the weights' weight rows run across the output.
MOE_CONSTANT int kGevmColumns = 64;

// A threadgroup has split_slots * split_k SIMD groups, which split an output's slots and K.
struct GemvParams {
  MatmulParams matmul;
  int split_slots;
  int split_k;
};

// The `index`-th tile of an expert's rows. The matmuls' table is one of these for each tile, and
// then the slot of each row.
struct alignas(16) RowTile {
  int expert;  // -1 for a tile that this routing leaves empty.
  int first_row;
  int rows;  // Of the expert, as is `first_row`.
  int index;
};

struct GemmParams {
  MatmulParams matmul;
  int row_tiles;
  int segment;  // With no table: the consecutive slots that share an expert. Otherwise 0.
  int band;     // Row tiles that run side by side, so that they find each other's weights in cache.
  int parts;    // Tiles for each of the table's, which may have been sorted for a taller one.
};

}  // namespace moe
