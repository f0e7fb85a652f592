// What a matmul learns at run time. Sizes are here, not in the specialisation, so that a new shape
// compiles nothing.
#pragma once

#include "portable/activations.h"
#include "portable/minifloat.h"
#include "portable/slots.h"

namespace moe {

// What the epilogue multiplies a column's sum by.
enum class ColumnScale : int { none, per_expert, per_column };

// A scale per expert is nvfp4's: the tensor's largest magnitude, which stands for 6 * 448.
MOE_CONSTANT float kGlobalScaleUnit = 2688.0f;

// Where a stack of matrices lies. Each weight row is one stream of codes, and scale groups run
// along it. Counted in rows' lengths, the codes of (expert, row) start at
//   expert * expert_rows + row * row_step,
// and the scale of (expert, row, group) is at
//   expert * expert_stride + row / rows_per_scale * row_stride + group * group_stride.
struct MatrixParams {
  int expert_rows;
  int row_step;
  int expert_stride;
  int row_stride;
  int group_stride;
  int rows_per_scale;
  // Of the [E, N] bias that is added to the matmul.
  int bias_expert_stride;
  int bias_stride;
  Element bias_type;
  ColumnScale column_scale;
  float lora_scale;
};

// For each output row r, over its slots s = r * slots_per_output + j that are not dropped:
//   out[r] = sum of row_scales[s] * activation(gate_e(x[x_row(s)]), up_e(x[x_row(s)]))
// With a gate and no activation, a row is the gate's N columns and then up's. A projection with an
// adapter gains lora_scale * B_e z[s], where an earlier launch has made z[s] = A_e x[x_row(s)].
struct MatmulParams {
  SlotParams slots;
  int K;
  int N;
  int slots_per_output;    // Above 1 only for a plain matmul with row scales.
  Element row_scale_type;  // Row scales are routing weights, or the scales of FP8 activations.
  MatrixParams up;
  MatrixParams gate;
  ActivationParams activation;
};

}  // namespace moe
