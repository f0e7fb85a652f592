// Walks a lane's few weight rows along K, a pack of each at a time.
#pragma once

#include "metal/matmul/matrix.h"

namespace moe {

// The rows share three pointers, which advance, and each keeps 32-bit offsets from them. An Apple
// GPU's load adds such an offset itself.
template <typename F, int Rows, int Pack>
struct PackLoader {
  static MOE_CONSTANT int kBytes = Pack * F::kBits / 8;
  static MOE_CONSTANT int kWords = (kBytes + 3) / 4;
  static MOE_CONSTANT int kUnit = (kBytes | 16) & -(kBytes | 16);

  WeightRow<F> at;
  uint code_offsets[Rows];
  uint scale_offsets[Rows];
  uint words[Rows][kWords];
  StoredScale<F> scales[Rows];

  // Rows past the matrix repeat its last one, so no step checks them. Their sums go unused.
  MOE_FUNC void start(Matrix matrix, int first_row, int row_step, int k) thread {
    const int first = min(first_row, matrix.rows - 1);
    const uint stride = uint(matrix.row_bytes<F>() / kUnit * matrix.all.p.row_step);
    at = matrix.row<F>(first);
    advance(0, k);
    MOE_UNROLL
    for (int r = 0; r < Rows; r++) {
      const int ahead = r == 0 ? 0 : min(r * row_step, matrix.rows - 1 - first);
      code_offsets[r] = uint(ahead) * stride;
      scale_offsets[r] =
          uint(matrix.scale_offset<F>(first + ahead) - matrix.scale_offset<F>(first));
    }
  }

  MOE_FUNC void advance(int k, int step) thread {
    const uint groups = at.scale_index(int(uint(k) % F::kGroup) + step);
    at.codes += uint(step) / 8 * F::kBits;
    at.scales += groups;
    at.biases += groups;
  }

  MOE_FUNC void load_codes() thread {
    MOE_UNROLL
    for (int r = 0; r < Rows; r++)
      load_words<kBytes>(at.codes + size_t(code_offsets[r]) * kUnit, words[r]);
  }

  MOE_FUNC void load_scales() thread {
    MOE_UNROLL
    for (int r = 0; r < Rows; r++) scales[r] = at.stored_scale(scale_offsets[r]);
  }

  MOE_FUNC void load() thread {
    load_codes();
    load_scales();
  }

  MOE_FUNC void clear() thread {
    MOE_UNROLL
    for (int r = 0; r < Rows; r++) {
      MOE_UNROLL
      for (int w = 0; w < kWords; w++) words[r][w] = 0;
      scales[r] = StoredScale<F>{0, 0};
    }
  }
};

// A lane takes rows of either the gate or up, so it holds one set of pointers. Only where the two
// have different formats do lanes part ways.
template <typename P, int Rows, int Pack>
struct WeightLoader {
  using Up = typename P::Up;
  using Gate = typename P::Gate;
  static MOE_CONSTANT bool kMixed = !is_same_v<Up, Gate>;
  static MOE_CONSTANT int kDistance = Up::Codes::kDistance;

  PackLoader<Up, Rows, Pack> usual;
  PackLoader<Gate, Rows, Pack> other;
  bool takes_other;

  MOE_FUNC void start(Matrix own, bool is_gate, int first_row, int row_step, int k) thread {
    takes_other = kMixed && is_gate;
    usual.start(own, first_row, row_step, k);
    if constexpr (kMixed) other.start(own, first_row, row_step, k);
  }

  // From the pack at `k`.
  MOE_FUNC void advance(int k, int step) thread {
    usual.advance(k, step);
    if constexpr (kMixed) other.advance(k, step);
  }

  // Unless it `is_inside` the rows, a pack is zeros and nothing is read.
  MOE_FUNC void load(bool is_inside = true) thread {
    if (is_inside && !(kMixed && takes_other)) {
      usual.load();
    } else {
      usual.clear();
    }
    if constexpr (kMixed) {
      other.clear();
      if (is_inside && takes_other) other.load();
    }
  }

  // Weights i and i + kDistance of a row's pack.
  MOE_FUNC Pair pair(int row, int i) const thread {
    if constexpr (kMixed) {
      if (takes_other)
        return Gate::template dequantize<kDistance>(other.words[row], i, other.scales[row].widen());
    }
    return Up::dequantize(usual.words[row], i, usual.scales[row].widen());
  }
};

}  // namespace moe
