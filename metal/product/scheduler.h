// Which rows, expert and columns a threadgroup of the tiled kernel takes.
#pragma once

#include "metal/common.h"
#include "metal/portable/tiles.h"

namespace moe {

struct TilePlace {
  int row_tile;
  int first_column;
  int expert;  // -1 for a tile that this routing leaves empty.
  int rows;
};

// The sort pads each expert's rows to whole tiles, so a tile has one expert and needs no search.
struct Schedule {
  const device int* offsets;
  const device int* counts;
  const device int* block_experts;

  template <int Rows, int Columns>
  MOE_FUNC TilePlace place(long position, int columns, int row_tiles, int band) const thread {
    const Quotient in_band = divided(position, band * ceil_div(columns, Columns));
    const long row_tile = in_band.whole * band + in_band.rest % band;
    if (row_tile >= row_tiles) return TilePlace{-1, 0, -1, 0};

    TilePlace result{int(row_tile), in_band.rest / band * Columns, block_experts[row_tile], 0};
    if (result.expert < 0) return result;
    const int remaining = offsets[result.expert] + counts[result.expert] - result.row_tile * Rows;
    result.rows = min(remaining, int(Rows));
    return result;
  }
};

}  // namespace moe
