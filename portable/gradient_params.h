// What the backward pass's own kernels learn at run time.
#pragma once

#include "portable/activations.h"
#include "portable/minifloat.h"

namespace moe {

// From each slot's projections (the gate's, if any, and then up's) and the gradient of its hidden
// row before the routing weight, to the planes below and the gradient of that weight.
struct ActivationGradientParams {
  int slots;
  int columns;  // A multiple of 16.
  Element weight_type;
  ActivationParams activation;
};

// Each is [slots, columns]: the hidden rows themselves, and two gradients.
enum ActivationPlane { kHiddenPlane, kUpPlane, kGatePlane };

// For each expert, over its slots s in a fixed order:
//   out[i, j] = scale * sum of weights[s] * thin[s, first_thin + i] * wide[row of s, j]
struct OuterSumsParams {
  int experts;
  int slots_per_wide_row;
  int wide;
  int thin;
  int first_thin;
  int thin_stride;
  int is_transposed;  // Whether an expert's result is [wide, thin].
  int row_tiles;      // In a GPU's table.
  Element weight_type;
  float scale;
};

// What a threadgroup takes of one expert's result.
MOE_CONSTANT int kOuterThin = 8;
MOE_CONSTANT int kOuterWide = 128;
MOE_CONSTANT int kGradientThreads = 128;

}  // namespace moe
