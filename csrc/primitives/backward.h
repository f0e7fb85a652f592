// The launches that only a backward pass has. portable/gradient_params.h gives their formulas.
#pragma once

#include "csrc/primitives/sort.h"
#include "portable/gradient_params.h"

namespace moe {

// The planes, stacked along a new first axis, and the float32 gradient of each slot's weight.
std::pair<mx::array, mx::array> activation_gradient(Builder& builder, const mx::array& projected,
                                                    const mx::array& unweighted,
                                                    const MaybeArray& weights,
                                                    Activation activation, ActivationParams params);

struct OuterOptions {
  int first_thin = 0;
  int thin;
  bool is_transposed = false;
  float scale = 1;
  mx::Dtype type = mx::float32;
};

// The slots' x is the wide operand, and `thin` has a row for each slot. They have no expert map. A
// GPU needs a table, float32 `thin` rows, and wide ones that are a multiple of 16 long.
mx::array sum_outer_products(Builder& builder, const SlotArrays& slots, const MaybeTable& table,
                             const mx::array& thin, const MaybeArray& weights,
                             const OuterOptions& options);

}  // namespace moe
