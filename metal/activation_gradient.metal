// Takes a layer's gradient back through its activation, with a SIMD group for each slot.
#include "metal/common.h"
#include "portable/dual.h"
#include "portable/gradient_params.h"

namespace moe {

template <typename T, bool Gated, typename Function>
[[kernel]] void activation_gradient(const device T* projected [[buffer(0)]],
                                    const device T* unweighted [[buffer(1)]],
                                    const device uchar* weights [[buffer(2)]],
                                    device T* planes [[buffer(3)]],
                                    device float* for_weights [[buffer(4)]],
                                    const constant ActivationGradientParams& params [[buffer(5)]],
                                    uint3 group [[threadgroup_position_in_grid]],
                                    uint simd [[simdgroup_index_in_threadgroup]],
                                    uint lane [[thread_index_in_simdgroup]]) {
  constexpr int kWidth = 16 / sizeof(T);
  const ActivationGradientParams p = params;
  const long slot = flat_position(group) * (kGradientThreads / kSimdSize) + long(simd);
  if (slot >= p.slots) return;
  const float weight = routing_weight(weights, p.weight_type, int(slot));
  const long plane = long(p.slots) * p.columns;
  projected += slot * p.columns * (Gated ? 2 : 1);

  float dot = 0.0f;
  for (int column = int(lane) * kWidth; column < p.columns; column += kSimdSize * kWidth) {
    const long at = slot * p.columns + column;
    float first[kWidth], second[kWidth], given[kWidth];
    load_floats<T, kWidth>(projected + column, first);
    if constexpr (Gated) load_floats<T, kWidth>(projected + p.columns + column, second);
    load_floats<T, kWidth>(unweighted + at, given);
    MOE_UNROLL
    for (int i = 0; i < kWidth; i++) {
      const Dual<float> hidden =
          with_slopes<Function, ShaderMath>(first[i], Gated ? second[i] : 1.0f, p.activation);
      dot = fma(given[i], hidden.value, dot);
      first[i] = weight * given[i] * hidden.by_gate;
      second[i] = weight * given[i] * hidden.by_up;
      given[i] = hidden.value;
    }
    store_floats<T, kWidth>(given, planes + kHiddenPlane * plane + at);
    store_floats<T, kWidth>(first, planes + (Gated ? kGatePlane : kUpPlane) * plane + at);
    if constexpr (Gated) store_floats<T, kWidth>(second, planes + kUpPlane * plane + at);
  }
  dot = simd_sum(dot);
  if (lane == 0) for_weights[slot] = dot;
}

}  // namespace moe
