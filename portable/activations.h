// The activations, for any value type V that has arithmetic, comparisons and a Math with `exp`,
// `tanh` and `divide`: a float in the shaders, a vector on the CPU, and for gradients a Dual.
#pragma once

#include "portable/language.h"

// The one list. Each name needs a struct below, or no engine compiles.
#define MOE_ACTIVATIONS(X) \
  X(identity) X(swiglu) X(swiglu_oai) X(swiglu_capped) X(geglu) X(situ) X(relu2) X(relu) X(gelu_erf)

namespace moe {

#define MOE_ENUMERATOR(name) name,
enum class Activation : int { MOE_ACTIVATIONS(MOE_ENUMERATOR) count };
#undef MOE_ENUMERATOR

struct ActivationParams {
  float alpha;  // swiglu_oai: the sigmoid's slope. situ: the gate's bound.
  float limit;  // Where values are clamped, or infinity. situ: up's bound, or infinity.
};

template <typename Condition, typename V>
MOE_FUNC V choose(Condition condition, V if_true, V if_false) {
  return condition ? if_true : if_false;
}

// As in MLX's minimum and maximum, NaN passes through, and the limit itself has no slope.
template <typename V>
MOE_FUNC V at_most(V value, float limit) {
  return choose(value >= limit, V{} + limit, value);
}

template <typename V>
MOE_FUNC V at_least(V value, float limit) {
  return choose(value <= limit, V{} + limit, value);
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

template <typename V>
struct Dual;

template <typename Math, typename V>
MOE_FUNC Dual<V> gated_by(Dual<V> value, Dual<V> argument);

// An expert with no gate passes its one projection as `gate`, and 1 as `up`.
namespace activation {

struct identity {
  template <typename Math, typename V>
  MOE_FUNC static V of(V gate, V, ActivationParams) {
    return gate;
  }
};

struct swiglu {
  template <typename Math, typename V>
  MOE_FUNC static V of(V gate, V up, ActivationParams p) {
    const V capped = at_most(gate, p.limit);
    return gated_by<Math>(capped, capped) * clipped(up, p.limit);
  }
};

struct swiglu_oai {
  template <typename Math, typename V>
  MOE_FUNC static V of(V gate, V up, ActivationParams p) {
    const V capped = at_most(gate, p.limit);
    return gated_by<Math>(capped, p.alpha * capped) * (clipped(up, p.limit) + 1.0f);
  }
};

struct swiglu_capped {
  template <typename Math, typename V>
  MOE_FUNC static V of(V gate, V up, ActivationParams p) {
    return at_most(gated_by<Math>(gate, gate), p.limit) * clipped(up, p.limit);
  }
};

struct geglu {
  template <typename Math, typename V>
  MOE_FUNC static V of(V gate, V up, ActivationParams) {
    // (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel for negative z.
    return gated_by<Math>(gate, 1.5957691216f * (gate + 0.044715f * gate * gate * gate)) * up;
  }
};

struct situ {
  template <typename Math, typename V>
  MOE_FUNC static V of(V gate, V up, ActivationParams p) {
    const V bounded = p.limit < 3.0e38f ? p.limit * Math::tanh(up / p.limit) : up;
    return gated_by<Math>(p.alpha * Math::tanh(gate / p.alpha), gate) * bounded;
  }
};

struct relu2 {
  template <typename Math, typename V>
  MOE_FUNC static V of(V gate, V up, ActivationParams) {
    const V positive = at_least(gate, 0.0f);
    return positive * positive * up;
  }
};

struct relu {
  template <typename Math, typename V>
  MOE_FUNC static V of(V gate, V up, ActivationParams) {
    return at_least(gate, 0.0f) * up;
  }
};

struct gelu_erf {
  // Metal has no erf. With t = 1 / (1 + z / 2), erfc(z) is t * exp(P(t) - z^2), and this
  // least-squares P is within 3e-7, so the negative tail keeps its relative accuracy.
  template <typename Math, typename V>
  MOE_FUNC static V of(V gate, V up, ActivationParams) {
    const V z = choose(gate < 0.0f, -gate, gate) * 0.70710678f;
    const V t = Math::divide(V{} + 1.0f, 1.0f + 0.5f * z);
    V p = (0.163502703f * t - 0.780844174f) * t + 1.38904059f;
    p = ((p * t - 1.00073813f) * t + 0.167046297f) * t - 0.127352392f;
    p = (((p * t + 0.0772526687f) * t + 0.377980429f) * t + 0.999606059f) * t - 1.26549398f;
    const V tail = 0.5f * t * Math::exp(p - z * z);
    return gate * choose(gate < 0.0f, tail, 1.0f - tail) * up;
  }
};

}  // namespace activation
}  // namespace moe
