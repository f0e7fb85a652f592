// LoRA's second matmul, which is so shallow that the epilogue takes it.
#pragma once

#include "csrc/cpu/kernel/weight_rows.h"

namespace moe::cpu {
namespace {

// Ranks whose factors stay in registers while a row's columns pass.
constexpr int kRanksAtOnce = 8;

// The task's columns of one expert's B, as [rank, stride] floats.
const float* lora_columns(const Task& task, const Matrix& matrix, int64_t expert, int stride,
                          Scratch& scratch) {
  const int64_t N = task.matmul->params.N, rank = matrix.lora_rank;
  float* b = reserve<float>(scratch, Scratch::by_group, round_up(rank, kLanes) * stride);
  if (!task.matmul->transpose) {
    for (int j = 0; j < rank; ++j) {
      widen(b + int64_t(j) * stride, matrix.lora_b, matrix.lora_type,
            (expert * rank + j) * N + task.first_column, task.columns);
    }
    return b;
  }
  float* rows = reserve<float>(scratch, Scratch::row, kLanes * (rank + 1));
  std::memset(rows, 0, sizeof(float) * kLanes * (rank + 1));
  for (int column = 0; column < task.columns; column += kLanes) {
    const int64_t first = (expert * N + task.first_column + column) * rank;
    const uintptr_t later = uintptr_t(element_at(matrix.lora_b, matrix.lora_type, first)) + 2048;
    for (int at = 0; at < kLanes * rank * size_of(matrix.lora_type); at += kCacheLine) {
      prefetch<Cache::first>(later + at);
    }
    widen(rows, matrix.lora_b, matrix.lora_type, first,
          lesser(kLanes, task.columns - column) * rank);
    for (int j = 0; j < rank; j += kLanes) {
      Floats square[kLanes];
      MOE_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(rows + i * rank + j);
      transpose(square);
      MOE_UNROLL
      for (int i = 0; i < kLanes; ++i) store(b + int64_t(j + i) * stride + column, square[i]);
    }
  }
  return b;
}

void add_lora(const Task& task, const Projection& projection, const Batch& batch, Sums sums,
              Scratch& scratch) {
  const Matmul& matmul = *task.matmul;
  const int rank = projection.matrix.lora_rank;
  if (rank == 0) return;
  const int gate_rank = task.gate ? task.gate->matrix.lora_rank : 0;
  const int64_t ranks = gate_rank + task.up->matrix.lora_rank;
  const float* z = matmul.lora_rows + (&projection == task.up ? gate_rank : 0);
  const int64_t expert = matmul.lora_ids[int64_t(batch.slots[0]) * matmul.slots.p.id_words];
  const float* b = lora_columns(task, projection.matrix, expert, sums.stride, scratch);

  for (int first = 0; first < rank; first += kRanksAtOnce) {
    with_constant<kRanksAtOnce>(lesser(kRanksAtOnce, rank - first), [&](auto ranks_now) MOE_LAMBDA {
      constexpr int count = ranks_now;
      for (int row = 0; row < batch.rows; ++row) {
        Floats factors[count];
        MOE_UNROLL
        for (int j = 0; j < count; ++j) {
          factors[j] =
              splat(projection.params.lora_scale * z[batch.slots[row] * ranks + first + j]);
        }
        for (int column = 0; column < task.columns; column += kLanes) {
          Floats sum = load<Floats>(sums.at(row, column));
          MOE_UNROLL
          for (int j = 0; j < count; ++j) {
            sum += factors[j] * load<Floats>(b + int64_t(first + j) * sums.stride + column);
          }
          store(sums.at(row, column), sum);
        }
      }
    });
  }
}

}  // namespace
}  // namespace moe::cpu
