// A tile as an engine sees it: rows to read, matrices to decode, and the epilogue.
#pragma once

#include "metal/matmul/matrix.h"

namespace moe {

// Rows count from the tile's first row and columns from its first column.
template <typename P>
struct Tile {
  using X = typename P::X;
  using Out = typename P::Out;
  // Only a plain FP8 matmul has a factor for each row, which is its activations' scale.
  static MOE_CONSTANT bool kHasRowFactors = !P::kGated && P::Up::kBlockScaled;

  const device X* x;
  device Out* out;
  const threadgroup int* x_rows;
  const threadgroup int* out_rows;
  Matrix<typename P::Up> up;
  Matrix<typename P::Gate> gate;
  ActivationParams activation;
  int rows;
  int first_column;
  int K;
  int columns;  // Of the whole matmul.
  const device uchar* weights;
  Element weight_type;

  MOE_FUNC const device X* x_row(int row) const thread { return P::row_of(x, x_rows[row], K); }

  MOE_FUNC device Out* out_row(int row) const thread {
    return out + size_t(out_rows[row]) * size_t(columns) + first_column;
  }

  MOE_FUNC float row_factor(int slot) const thread {
    return kHasRowFactors ? routing_weight(weights, weight_type, slot) : 1.0f;
  }

  MOE_FUNC void store(int row, int column, float gate_sum, float up_sum) const thread {
    const int at = first_column + column;
    if (row >= rows || at >= columns) return;
    if (P::kGated) gate_sum = gate.finish(at).of(gate_sum);
    out_row(row)[column] =
        P::output(gate_sum, up.finish(at).of(up_sum) * row_factor(out_rows[row]), activation);
  }

  // Stores the sums of two adjacent staged weight rows: a gate and its up, or two plain columns.
  MOE_FUNC void store_pair(int row, int even_n, float first, float second) const thread {
    if (P::kGated) {
      store(row, even_n / 2, first, second);
    } else {
      store(row, even_n, 0.0f, first);
      store(row, even_n + 1, 0.0f, second);
    }
  }
};

}  // namespace moe
