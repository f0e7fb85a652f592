// Which rows, expert and columns each tile of the tiled kernel has.
#pragma once

#include "metal/common.h"
#include "metal/portable/table.h"
#include "metal/portable/tiles.h"

namespace moe {

struct TilePlace {
  int expert;  // -1 for a tile that this routing leaves empty.
  int first_row;
  int rows;
  int first_column;
};

// The sort pads each expert's rows to whole tiles, so a tile has one expert and needs no search.
// With no sort, rows are slots, and each run of slots that share an id has tiles of its own.
struct Schedule {
  Slots slots;
  TableOf<const int> table;
  int row_tiles;
  int run;
  int band;

  MOE_FUNC int slot(int row) const thread { return run != 0 ? row : table.row_to_slot[row]; }

  template <int Columns>
  MOE_FUNC long positions(int columns) const thread {
    return long(ceil_div(row_tiles, band) * band) * ceil_div(columns, Columns);
  }

  // An expert's tiles share its rows as evenly as multiples of `RowStep` allow.
  template <int Rows, int RowStep, int Columns>
  MOE_FUNC TilePlace place(long position, int columns) const thread {
    const Quotient in_band = divided(position, band * ceil_div(columns, Columns));
    const long row_tile = in_band.whole * band + in_band.rest % band;
    const TilePlace empty{-1, 0, 0, 0};
    if (row_tile >= row_tiles) return empty;

    int expert, first_row, first_tile, count;
    if (run != 0) {
      const int index = int(row_tile) / ceil_div(run, Rows);
      first_row = index * run;
      first_tile = index * ceil_div(run, Rows);
      count = run;
      expert = slots.expert(first_row);
      if (expert < 0) return empty;
    } else {
      expert = table.block_experts[row_tile];
      if (expert < 0) return empty;
      first_row = table.offsets[expert];
      first_tile = first_row / Rows;
      count = table.counts[expert];
    }
    const int height =
        RowStep == Rows ? Rows : ceil_div(count, ceil_div(count, Rows) * RowStep) * RowStep;
    const int before = (int(row_tile) - first_tile) * height;
    const int remaining = count - before;
    return TilePlace{expert, first_row + before, min(remaining, height),
                     in_band.rest / band * Columns};
  }
};

}  // namespace moe
