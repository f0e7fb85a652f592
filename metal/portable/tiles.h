// What the host and the product kernels must agree on about the division of work.
#pragma once

#include "metal/portable/product_params.h"

namespace moe {

// The matrix-vector kernels: weight lines that one SIMD group takes, and lanes along each.
MOE_CONSTANT int kLinesPerSimd = 16;
MOE_CONSTANT int kLanesPerLine = 8;
MOE_CONSTANT int kMostMatvecSimds = 8;

// Columns that a threadgroup takes when the weights' lines run across the output.
MOE_CONSTANT int kVecmatColumns = 64;

// A threadgroup has slot_ways * k_ways SIMD groups, which split an output's slots and K.
struct MatvecParams {
  ProductParams product;
  int slot_ways;
  int k_ways;
};

// The `index`-th tile of an expert's rows. The products' table is one of these for each tile, and
// then the slot of each row.
struct alignas(16) RowTile {
  int expert;  // -1 for a tile that this routing leaves empty.
  int first_row;
  int rows;  // Of the expert, as is `first_row`.
  int index;
};

struct TiledParams {
  ProductParams product;
  int row_tiles;
  int run;   // With no table: the consecutive slots that share an expert. Otherwise 0.
  int band;  // Row tiles that run side by side, so that they find each other's weights in cache.
};

}  // namespace moe
