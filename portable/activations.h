// The activations, for any value type V that has arithmetic, comparisons, `?:` and a Math with
// `exp`, `tanh` and `divide`: a float in the shaders, a vector on the CPU.
#pragma once

#include "portable/language.h"

namespace moe {

enum class Activation : int { identity, swiglu, swiglu_oai, swiglu_capped, geglu, situ, relu2 };

struct ActivationParams {
  float alpha;  // swiglu_oai: the sigmoid's slope. situ: the gate's bound.
  float limit;  // Where values are clamped, or infinity. situ: up's bound, or infinity.
};

// Written as comparisons so that NaN passes through, as it does in MLX's minimum and maximum.
template <typename V>
MOE_FUNC V at_most(V value, float limit) {
  return value > limit ? V{} + limit : value;
}

template <typename V>
MOE_FUNC V at_least(V value, float limit) {
  return value < limit ? V{} + limit : value;
}

template <typename V>
MOE_FUNC V clipped(V value, float limit) {
  return at_least(at_most(value, limit), -limit);
}

// value * sigmoid(argument)
template <typename Math, typename V>
MOE_FUNC V gated_by(V value, V argument) {
  return Math::divide(value, 1.0f + Math::exp(-argument));
}

// An expert with no gate passes its one projection as `gate`, and 1 as `up`.
template <Activation Kind, typename Math, typename V>
MOE_FUNC V activate(V gate, V up, ActivationParams p) {
  if (Kind == Activation::swiglu) {
    const V capped = at_most(gate, p.limit);
    return gated_by<Math>(capped, capped) * clipped(up, p.limit);
  }
  if (Kind == Activation::swiglu_oai) {
    const V capped = at_most(gate, p.limit);
    return gated_by<Math>(capped, p.alpha * capped) * (clipped(up, p.limit) + 1.0f);
  }
  if (Kind == Activation::swiglu_capped) {
    return at_most(gated_by<Math>(gate, gate), p.limit) * clipped(up, p.limit);
  }
  if (Kind == Activation::geglu) {
    // (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel for negative z.
    return gated_by<Math>(gate, 1.5957691216f * (gate + 0.044715f * gate * gate * gate)) * up;
  }
  if (Kind == Activation::situ) {
    const V bounded = p.limit < 3.0e38f ? p.limit * Math::tanh(up / p.limit) : up;
    return gated_by<Math>(p.alpha * Math::tanh(gate / p.alpha), gate) * bounded;
  }
  if (Kind == Activation::relu2) {
    const V positive = at_least(gate, 0.0f);
    return positive * positive * up;
  }
  return gate;
}

}  // namespace moe
