// A tile as a loop sees it: rows to read, matrices to decode, and the epilogue.
#pragma once

#include "metal/matmul/matrix.h"

namespace moe {

// Where one row of a tile goes. A lane finds each of its rows and columns once, and then stores
// every element of its fragments where they cross.
template <typename P>
struct OutRow {
  device typename P::Out* to;
  int slot;
  float scale;
  bool is_inside;
};

// Two adjacent staged weight rows: a gate and its up, or two plain columns.
struct ColumnPair {
  int column;
  Finish first;
  Finish second;
};

// Rows count from the tile's first row and columns from its first column.
template <typename P>
struct Tile {
  using X = typename P::X;
  using Out = typename P::Out;

  const device X* x;
  device Out* out;
  // Rows past the tile repeat its last one, so no step checks them. Their sums go unused.
  const threadgroup int* x_rows;
  const threadgroup int* slots;
  Matrix up;
  Matrix gate;
  ActivationParams activation;
  int rows;
  int first_column;
  int K;
  int N;
  const device uchar* row_scales;
  Element row_scale_type;
  Adapters adapters;
  int lora_expert;

  MOE_FUNC const device X* x_row(int row) const thread { return P::row_of(x, x_rows[row], K); }

  MOE_FUNC float row_scale(int slot) const thread {
    return P::kHasRowScales ? read_float(row_scales, row_scale_type, size_t(slot)) : 1.0f;
  }

  MOE_FUNC OutRow<P> out_row(int row) const thread {
    const int slot = slots[row];
    return OutRow<P>{out + size_t(slot) * size_t(P::out_width(N)) + first_column, slot,
                     row_scale(slot), row < rows};
  }

  MOE_FUNC Finish finish(Matrix matrix, int column) const thread {
    return matrix.finish(min(first_column + column, N - 1));
  }

  MOE_FUNC float with_lora(float value, bool is_gate, int slot, int column) const thread {
    return P::with_lora(value, adapters, is_gate, lora_expert, slot, first_column + column);
  }

  // Takes projections that lack only their adapters' terms.
  MOE_FUNC void store(OutRow<P> row, int column, float gate_value, float up_value) const thread {
    if (!row.is_inside || first_column + column >= N) return;
    if (P::kGated) gate_value = with_lora(gate_value, true, row.slot, column);
    up_value = with_lora(up_value, false, row.slot, column);
    P::write(row.to + column, N, gate_value, up_value * row.scale, activation);
  }

  MOE_FUNC ColumnPair column_pair(int even_n) const thread {
    const int column = even_n / P::kProjections;
    if (P::kGated) return ColumnPair{column, finish(gate, column), finish(up, column)};
    return ColumnPair{column, finish(up, column), finish(up, column + 1)};
  }

  // Takes sums.
  MOE_FUNC void store(OutRow<P> row, ColumnPair pair, float first, float second) const thread {
    if (!P::kGated) store(row, pair.column, 0.0f, pair.first.of(first));
    store(row, pair.column + (P::kGated ? 0 : 1), pair.first.of(first), pair.second.of(second));
  }
};

}  // namespace moe
