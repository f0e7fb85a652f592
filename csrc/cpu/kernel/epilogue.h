// What happens to a batch's sums: global scale, bias, adapter, activation, routing weight and
// rounding.
#pragma once

#include "csrc/cpu/kernel/lora.h"
#include "csrc/cpu/kernel/vector_math.h"

namespace moe::cpu {
namespace {

void add_scale_and_bias(const Task& task, const Projection& projection, const Batch& batch,
                        Sums sums, Scratch& scratch) {
  const MatrixParams& params = projection.params;
  if (params.column_scale == ColumnScale::none && params.bias_type == Element::none) return;
  const float scale = params.column_scale == ColumnScale::per_expert
                          ? projection.matrix.column_scales[batch.expert] / kGlobalScaleUnit
                          : 1.0f;
  float* bias = reserve<float>(scratch, Scratch::row, 2 * sums.stride);
  float* scales = bias + sums.stride;
  for (int column = 0; column < task.columns; column += kLanes) {
    store(bias + column, Floats{});
    store(scales + column, splat(scale));
  }
  const int64_t first = int64_t(batch.expert) * task.matmul->params.N + task.first_column;
  if (params.column_scale == ColumnScale::per_column) {
    widen(scales, projection.matrix.column_scales, Element::float32, first, task.columns);
  }
  if (params.bias_type != Element::none) {
    const int64_t stride = params.bias_stride;
    const int64_t at =
        int64_t(batch.expert) * params.bias_expert_stride + task.first_column * stride;
    if (stride == 1) widen(bias, projection.matrix.bias, params.bias_type, at, task.columns);
    for (int column = 0; stride != 1 && column < task.columns; ++column) {
      bias[column] = widen_one(projection.matrix.bias, params.bias_type, at + column * stride);
    }
  }
  for (int row = 0; row < batch.rows; ++row) {
    for (int column = 0; column < task.columns; column += kLanes) {
      float* sum = sums.at(row, column);
      store(sum, load<Floats>(sum) * load<Floats>(scales + column) + load<Floats>(bias + column));
    }
  }
}

// Leaves the result in `up`.
template <typename Function>
void activate_row(const Task& task, const float* gate, float* up) {
  const ActivationParams params = task.matmul->params.activation;
  for (int column = 0; column < task.columns; column += kLanes) {
    const Floats first = load<Floats>((gate ? gate : up) + column);
    const Floats second = gate ? load<Floats>(up + column) : splat(1.0f);
    store(up + column, Function::template of<VectorMath>(first, second, params));
  }
}

#define MOE_ROW_FUNCTION(name) activate_row<activation::name>,
constexpr void (*kActivateRow[])(const Task&, const float*,
                                 float*) = {MOE_ACTIVATIONS(MOE_ROW_FUNCTION)};
#undef MOE_ROW_FUNCTION

void write_row(const Task& task, int64_t output, const float* values) {
  const Matmul& matmul = *task.matmul;
  narrow(matmul.out, matmul.out_type, output * matmul.params.N + task.first_column, values,
         task.columns);
}

// Writes each slot's row, or adds it to its output's row of `totals` if there are any.
void finish_batch(const Task& task, const Batch& batch, Sums gate, Sums up, Sums totals,
                  Scratch& scratch) {
  const Matmul& matmul = *task.matmul;
  const Element row_scale_type = matmul.params.row_scale_type;
  const int columns = task.columns;
  add_scale_and_bias(task, *task.up, batch, up, scratch);
  if (task.gate) add_scale_and_bias(task, *task.gate, batch, gate, scratch);
  add_lora(task, *task.up, batch, up, scratch);
  if (task.gate) add_lora(task, *task.gate, batch, gate, scratch);
  for (int row = 0; row < batch.rows; ++row) {
    const int slot = batch.slots[row];
    float* values = up.at(row, 0);
    if (task.keeps_both) {
      write_row(task, 2 * int64_t(slot), gate.at(row, 0));
      write_row(task, 2 * int64_t(slot) + 1, values);
      continue;
    }
    if (task.gate || matmul.activation != Activation::identity) {
      kActivateRow[int(matmul.activation)](task, task.gate ? gate.at(row, 0) : nullptr, values);
    }
    const bool weighted = row_scale_type != Element::none;
    const float weight = routing_weight(matmul.row_scales, row_scale_type, slot);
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
