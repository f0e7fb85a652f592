// The backward pass's own kernels on the CPU. Their parameters give the formulas.
#pragma once

#include "csrc/cpu/scratch.h"
#include "portable/gradient_params.h"
#include "portable/slots.h"

namespace moe::cpu {

struct ActivationGradient {
  ActivationGradientParams params;
  Activation activation;
  bool is_gated;
  Element type;
  const void* projected;
  const void* unweighted;
  const void* weights;
  void* planes;
  float* for_weights;
};

struct OuterSums {
  OuterSumsParams params;
  Slots slots;
  const void* wide;
  Element wide_type;
  const void* thin;
  Element thin_type;
  const void* weights;
  void* out;
  Element out_type;
};

// `instruction_set` is a position in instruction_sets().
void run(const ActivationGradient& job, int instruction_set);
void run(const OuterSums& job, int instruction_set);

// A task's share of OuterSums: some columns of `wide`, for all of one expert's slots.
struct OuterShare {
  int expert;
  const int* slots;
  int rows;
  int first_column;
  int columns;
};

struct GradientKernels {
  void (*activation)(const ActivationGradient&, int first_slot, int end_slot, Scratch&);
  void (*outer_sums)(const OuterSums&, OuterShare, Scratch&);
};

extern const GradientKernels gradients_avx512, gradients_avx2, gradients_baseline;

const GradientKernels& gradients_for(int instruction_set);

}  // namespace moe::cpu
