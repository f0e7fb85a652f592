// Dot products of a few rows of x with a SIMD group's worth of weight rows, with no staging.
#pragma once

#include "metal/matmul/matrix.h"
#include "portable/tiles.h"

namespace moe {

// Eight lanes share a weight row, each taking one pack of codes per step. That reads 128 adjacent
// bytes of a 4-bit weight row at once, and keeps all lanes busy for lengths such as 768.
MOE_CONSTANT int kRowsPerLane = kRowsPerSimd * kLanesPerRow / kSimdSize;

MOE_FUNC float sum_along_row(float value) {
  MOE_UNROLL
  for (ushort mask = 1; mask < kLanesPerRow; mask *= 2) value += simd_shuffle_xor(value, mask);
  return value;
}

// A lane's share of one matrix, and its running sums.
template <typename F, typename X, int BM, int BN, int Pack>
struct RowSums {
  using Decoder = typename F::Decoder;
  // Correcting for the codes' offsets once per pack saves an operation per weight and costs four
  // bits of float32's 24. Several rows share that operation, and float32 input needs the bits.
  static MOE_CONSTANT bool kDefersOffsets = F::kHasBias && BM == 1 && sizeof(X) == 2;

  // Otherwise codes count from the middle of their range, so that the sums of codes and of biases
  // do not cancel each other.
  static MOE_CONSTANT float kMiddle = kDefersOffsets ? 0.0f : float(1 << F::kBits) / 2.0f - 0.5f;

  WeightRow<F> w_rows[BN];
  float sums[BM][BN];
  uint words[BN][(Pack * F::kBits + 31) / 32];
  StoredScale<F> scales[BN];
  StoredScale<F> next_scales[BN];
  float partial[BM][BN];
  float x_sums[BM][Decoder::kPerWindow];

  // Weight rows past the matrix repeat its last one, and the caller leaves their sums unused.
  MOE_FUNC void start(Matrix<F> matrix, int first_n) thread {
    MOE_UNROLL
    for (int l = 0; l < BN; l++) {
      w_rows[l] = matrix.w_row(min(first_n + l, matrix.w_rows - 1));
      MOE_UNROLL
      for (int r = 0; r < BM; r++) sums[r][l] = 0.0f;
    }
  }

  // Scales are loaded a step early. Otherwise a compiler that is short of registers loads them at
  // the end of the step, where they are used, and each step waits for memory twice.
  MOE_FUNC void fetch_scales(int k) thread {
    MOE_UNROLL
    for (int l = 0; l < BN; l++) next_scales[l] = w_rows[l].stored_scale(k);
  }

  MOE_FUNC void begin_pack(int k) thread {
    MOE_UNROLL
    for (int l = 0; l < BN; l++) {
      w_rows[l].template load<Pack>(k, words[l]);
      scales[l] = next_scales[l];
    }
    MOE_UNROLL
    for (int r = 0; r < BM; r++) {
      MOE_UNROLL
      for (int l = 0; l < BN; l++) partial[r][l] = 0.0f;
      MOE_UNROLL
      for (int w = 0; w < Decoder::kPerWindow; w++) x_sums[r][w] = 0.0f;
    }
  }

  // `x` holds eight values of each row, from code `first` of the pack on.
  MOE_FUNC void add_eight(int first, const thread float* x) thread {
    MOE_UNROLL
    for (int i = 0; i < 8; i++) {
      MOE_UNROLL
      for (int l = 0; l < BN; l++) {
        float weight = Decoder::raw(words[l], first + i);
        if (F::kHasBias && !kDefersOffsets) weight -= Decoder::offset(i) + kMiddle;
        MOE_UNROLL
        for (int r = 0; r < BM; r++) partial[r][l] = fma(weight, x[8 * r + i], partial[r][l]);
      }
      MOE_UNROLL
      for (int r = 0; r < BM; r++) x_sums[r][i % Decoder::kPerWindow] += x[8 * r + i];
    }
  }

  MOE_FUNC void end_pack() thread {
    MOE_UNROLL
    for (int r = 0; r < BM; r++) {
      float x_sum = 0.0f;
      float offsets = 0.0f;
      MOE_UNROLL
      for (int w = 0; w < Decoder::kPerWindow; w++) {
        x_sum += x_sums[r][w];
        if (kDefersOffsets) offsets = fma(Decoder::offset(w), x_sums[r][w], offsets);
      }
      MOE_UNROLL
      for (int l = 0; l < BN; l++) {
        const float dot = (partial[r][l] - offsets) * Decoder::kFactor;
        const Scale scale = scales[l].widen();
        sums[r][l] = fma(dot, scale.factor, sums[r][l]);
        if (F::kHasBias)
          sums[r][l] =
              fma(x_sum, kDefersOffsets ? scale.bias : fma(kMiddle, scale.factor, scale.bias),
                  sums[r][l]);
      }
    }
  }
};

// A lane's share of the matmul: `kColumns` columns of up, and of gate if there is one.
template <typename P, int BM>
struct Dots {
  using X = typename P::X;
  static MOE_CONSTANT int kColumns = kRowsPerLane / P::kProjections;
  static MOE_CONSTANT int kPack = P::kPack;

  const device X* rows[BM];
  RowSums<typename P::Up, X, BM, kColumns, kPack> up;
  RowSums<typename P::Gate, X, BM, kColumns, kPack> gate;

  MOE_FUNC static int first_column(int lane) { return lane / kLanesPerRow * kColumns; }

  MOE_FUNC void fetch_scales(int k, int length) thread {
    if (k >= length) return;
    up.fetch_scales(k);
    if (P::kGated) gate.fetch_scales(k);
  }

  // Sums over every `parts`-th step along K, from step `part`. Set `rows` first.
  MOE_FUNC void run(Matrix<typename P::Up> up_matrix, Matrix<typename P::Gate> gate_matrix,
                    int column, int part, int parts, int lane) thread {
    up.start(up_matrix, column);
    gate.start(gate_matrix, column);
    const int step = kLanesPerRow * kPack;
    const int first = part * step + lane % kLanesPerRow * kPack;
    fetch_scales(first, up_matrix.length);
    for (int k = first; k < up_matrix.length; k += parts * step) {
      up.begin_pack(k);
      if (P::kGated) gate.begin_pack(k);
      fetch_scales(k + parts * step, up_matrix.length);
      MOE_UNROLL
      for (int i = 0; i < kPack; i += 8) {
        float x[BM * 8];
        MOE_UNROLL
        for (int r = 0; r < BM; r++) load_floats<X, 8>(rows[r] + k + i, x + 8 * r);
        up.add_eight(i, x);
        if (P::kGated) gate.add_eight(i, x);
      }
      up.end_pack();
      if (P::kGated) gate.end_pack();
    }
  }
};

}  // namespace moe
