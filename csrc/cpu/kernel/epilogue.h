// What happens to a batch's sums: global scale, bias, activation, routing weight and rounding.
#pragma once

#include "csrc/cpu/kernel/vector_math.h"
#include "csrc/cpu/kernel/weight_rows.h"

namespace moe::cpu {
namespace {

void add_scale_and_bias(const Task& task, const Projection& projection, const Batch& batch,
                        Sums sums, Scratch& scratch) {
  const MatrixParams& params = projection.params;
  if (!params.has_global_scale && params.bias_type == Element::none) return;
  const float scale = params.has_global_scale == kScalePerExpert
                          ? projection.matrix.global_scale[batch.expert] / kGlobalScaleUnit
                          : 1.0f;
  float* bias = reserve<float>(scratch, Scratch::row, 2 * sums.stride);
  float* scales = bias + sums.stride;
  for (int column = 0; column < task.columns; column += kLanes) {
    store(bias + column, Floats{});
    store(scales + column, splat(scale));
  }
  const int64_t first = int64_t(batch.expert) * task.matmul->params.N + task.first_column;
  if (params.has_global_scale == kScalePerColumn) {
    widen(scales, projection.matrix.global_scale, Element::float32, first, task.columns);
  }
  if (params.bias_type != Element::none) {
    widen(bias, projection.matrix.bias, params.bias_type, first, task.columns);
  }
  for (int row = 0; row < batch.rows; ++row) {
    for (int column = 0; column < task.columns; column += kLanes) {
      float* sum = sums.at(row, column);
      store(sum, load<Floats>(sum) * load<Floats>(scales + column) + load<Floats>(bias + column));
    }
  }
}

// Leaves the result in `up`.
void activate_row(const Task& task, const float* gate, float* up) {
  const ActivationParams params = task.matmul->params.activation;
  constexpr int kKinds = int(Activation::relu2) + 1;
  with_constant<kKinds>(int(task.matmul->activation) + 1, [&](auto number) {
    constexpr Activation kKind = Activation(number - 1);
    for (int column = 0; column < task.columns; column += kLanes) {
      const Floats first = load<Floats>((gate ? gate : up) + column);
      const Floats second = gate ? load<Floats>(up + column) : splat(1.0f);
      store(up + column, activate<kKind, VectorMath>(first, second, params));
    }
  });
}

void write_row(const Task& task, int64_t output, const float* values) {
  const Matmul& matmul = *task.matmul;
  narrow(matmul.out, matmul.out_type, output * matmul.params.N + task.first_column, values,
         task.columns);
}

// Writes each slot's row, or adds it to its output's row of `totals` if there are any.
void finish_batch(const Task& task, const Batch& batch, Sums gate, Sums up, Sums totals,
                  Scratch& scratch) {
  const Matmul& matmul = *task.matmul;
  const Element weight_type = matmul.params.weight_type;
  const int columns = task.columns;
  add_scale_and_bias(task, *task.up, batch, up, scratch);
  if (task.gate) add_scale_and_bias(task, *task.gate, batch, gate, scratch);
  for (int row = 0; row < batch.rows; ++row) {
    const int slot = batch.slots[row];
    float* values = up.at(row, 0);
    if (task.gate || matmul.activation != Activation::identity) {
      activate_row(task, task.gate ? gate.at(row, 0) : nullptr, values);
    }
    const bool weighted = weight_type != Element::none;
    const float weight = weighted ? widen_one(matmul.weights, weight_type, slot) : 1.0f;
    if (totals.values) {
      float* total = totals.at(slot / matmul.params.slots_per_output - task.first_output, 0);
      for (int i = 0; i < columns; i += kLanes) {
        store(total + i, load<Floats>(total + i) + weight * load<Floats>(values + i));
      }
      continue;
    }
    for (int i = 0; weighted && i < columns; i += kLanes) {
      store(values + i, weight * load<Floats>(values + i));
    }
    write_row(task, slot, values);
  }
}

}  // namespace
}  // namespace moe::cpu
