#pragma once

#include "csrc/format.h"
#include "csrc/primitives/sort.h"

namespace moe {

// A validated stack of quantized matrices: `experts` of `weight rows` weight rows, each `length`
// codes long.
struct Matrix {
  mx::array codes;
  mx::array scales;
  MaybeArray biases;
  MaybeArray bias;
  MaybeArray global_scale;
  Format format;
  MatrixParams params;
  int experts;
  int w_rows;
  int length;
};

struct MatmulOptions {
  bool transpose = true;
  Activation activation = Activation::identity;
  ActivationParams activation_params{};
  mx::Dtype out_type = mx::float32;
};

// One row for each slot, in one launch of the builder's plan. The direct kernels take `weights` to
// sum each token's rows. Tiles take them only for a plain FP8 matmul with one slot per token.
mx::array multiply(Builder& builder, const SlotArrays& slots, const MaybeArray& table,
                   const Matrix& up, const Matrix* gate, const MaybeArray& weights,
                   const MatmulOptions& options);

}  // namespace moe
