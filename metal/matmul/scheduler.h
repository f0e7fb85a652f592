// Which rows, expert and columns each tile of the GEMM has.
#pragma once

#include "metal/common.h"
#include "portable/tiles.h"

namespace moe {

struct TilePlace {
  int expert;  // -1 for a tile that this routing leaves empty.
  int first_row;
  int rows;
  int first_column;
};

// The sort gives each tile one expert, so there is no search. With no sort, rows are slots, and
// each segment of slots that share an id has tiles of its own.
struct Schedule {
  Slots slots;
  const device RowTile* table;
  int row_tiles;
  int segment;
  int band;

  MOE_FUNC int slot(int row) const thread {
    return segment != 0 ? row : reinterpret_cast<const device int*>(table + row_tiles)[row];
  }

  template <int Columns>
  MOE_FUNC long positions(int columns) const thread {
    return long(ceil_div(row_tiles, band) * band) * ceil_div(columns, Columns);
  }

  template <int BM>
  MOE_FUNC RowTile row_tile(int position) const thread {
    if (segment == 0) return table[position];
    const int first = position / ceil_div(segment, BM) * segment;
    return RowTile{slots.expert(first), first, segment, position % ceil_div(segment, BM)};
  }

  // An expert's tiles share its rows as evenly as multiples of `RowStep` allow. Where each of the
  // table's tiles stands for several `parts`, the last of them may be left with no rows.
  template <int BM, int RowStep, int Columns>
  MOE_FUNC TilePlace place(long position, int columns, int parts = 1, int part = 0) const thread {
    const Quotient in_band = divided(position, band * ceil_div(columns, Columns));
    const long down = in_band.whole * band + in_band.rest % band;
    const RowTile own = down < row_tiles ? row_tile<BM>(int(down)) : RowTile{-1, 0, 0, 0};
    if (own.expert < 0) return TilePlace{-1, 0, 0, 0};

    const int height =
        RowStep == BM ? BM : ceil_div(own.rows, ceil_div(own.rows, BM) * RowStep) * RowStep;
    const int before = (own.index * parts + part) * height;
    const int remaining = own.rows - before;
    return TilePlace{own.expert, own.first_row + before, min(remaining, height),
                     in_band.rest / band * Columns};
  }
};

}  // namespace moe
