// What a quantized matmul learns at run time. Sizes are here, not in the specialisation, so that
// a new shape compiles nothing.
#pragma once

#include "portable/activations.h"
#include "portable/minifloat.h"
#include "portable/slots.h"

namespace moe {

// How a weight's bits read. Integer codes have a bias beside each scale; the others have none.
enum class Code : int { integer, e2m1, e4m3 };

// nvfp4's global scale is the tensor's largest magnitude, which stands for 6 * 448.
MOE_CONSTANT float kGlobalScaleUnit = 2688.0f;

// Values of `has_global_scale`. Block-scaled FP8 can have a plain factor for each [expert, column].
MOE_CONSTANT int kScalePerExpert = 1;
MOE_CONSTANT int kScalePerColumn = 2;

// A stored matrix has `weight rows` packed weight rows per expert, and scale groups run along each
// weight row. The scale of (expert, weight row, group) is at
//   expert * expert_stride + weight row / rows_per_scale * row_stride + group * group_stride.
struct MatrixParams {
  int expert_stride;
  int row_stride;
  int group_stride;
  int rows_per_scale;
  Element bias_type;  // Of the [experts, columns] bias that is added to the matmul.
  int has_global_scale;
};

// For each output row r, over its slots s = r * slots_per_output + j that are not dropped:
//   out[r] = sum of weights[s] * activate(gate_e(x[x_row(s)]), up_e(x[x_row(s)]))
struct MatmulParams {
  SlotParams slots;
  int K;
  int N;
  int slots_per_output;  // Above 1 only for a plain matmul with routing weights.
  Element weight_type;   // Of the routing weights.
  MatrixParams up;
  MatrixParams gate;
  ActivationParams activation;
};

}  // namespace moe
