// Dual numbers, which take an activation's slopes from its own formula.
#pragma once

#include "portable/activations.h"

namespace moe {

template <typename V>
struct Dual {
  V value;
  V by_gate;
  V by_up;
};

// f(a), given f and its slope at a. Where f is flat, an infinite slope of a does not count.
template <typename V>
MOE_FUNC Dual<V> chained(Dual<V> a, V value, V slope) {
  return Dual<V>{value, choose(slope == 0.0f, V{}, slope * a.by_gate),
                 choose(slope == 0.0f, V{}, slope * a.by_up)};
}

template <typename V>
MOE_FUNC Dual<V> operator+(Dual<V> a, Dual<V> b) {
  return Dual<V>{a.value + b.value, a.by_gate + b.by_gate, a.by_up + b.by_up};
}

template <typename V>
MOE_FUNC Dual<V> operator+(Dual<V> a, float b) {
  return Dual<V>{a.value + b, a.by_gate, a.by_up};
}

template <typename V>
MOE_FUNC Dual<V> operator*(Dual<V> a, Dual<V> b) {
  return Dual<V>{a.value * b.value, a.by_gate * b.value + a.value * b.by_gate,
                 a.by_up * b.value + a.value * b.by_up};
}

template <typename V>
MOE_FUNC Dual<V> operator*(Dual<V> a, float b) {
  return Dual<V>{a.value * b, a.by_gate * b, a.by_up * b};
}

template <typename V>
MOE_FUNC Dual<V> operator/(Dual<V> a, float b) {
  return Dual<V>{a.value / b, a.by_gate / b, a.by_up / b};
}

// clang-format off
template <typename V> MOE_FUNC Dual<V> operator+(float a, Dual<V> b) { return b + a; }
template <typename V> MOE_FUNC Dual<V> operator*(float a, Dual<V> b) { return b * a; }
template <typename V> MOE_FUNC Dual<V> operator-(Dual<V> a) { return a * -1.0f; }
template <typename V> MOE_FUNC Dual<V> operator-(Dual<V> a, Dual<V> b) { return a + -b; }
template <typename V> MOE_FUNC Dual<V> operator-(Dual<V> a, float b) { return a + -b; }
template <typename V> MOE_FUNC Dual<V> operator-(float a, Dual<V> b) { return -b + a; }
template <typename V> MOE_FUNC auto operator<(Dual<V> a, float b) { return a.value < b; }
template <typename V> MOE_FUNC auto operator<=(Dual<V> a, float b) { return a.value <= b; }
template <typename V> MOE_FUNC auto operator>=(Dual<V> a, float b) { return a.value >= b; }
// clang-format on

template <typename Condition, typename V>
MOE_FUNC Dual<V> choose(Condition condition, Dual<V> a, Dual<V> b) {
  return Dual<V>{choose(condition, a.value, b.value), choose(condition, a.by_gate, b.by_gate),
                 choose(condition, a.by_up, b.by_up)};
}

template <typename Math>
struct DualMath {
  using Plain = Math;

  template <typename V>
  MOE_FUNC static Dual<V> exp(Dual<V> a) {
    // The CPU's exp never reaches zero.
    const V value = choose(a.value < -86.0f, V{}, Math::exp(a.value));
    return chained(a, value, value);
  }

  template <typename V>
  MOE_FUNC static Dual<V> tanh(Dual<V> a) {
    const V value = Math::tanh(a.value);
    return chained(a, value, 1.0f - value * value);
  }

  template <typename V>
  MOE_FUNC static Dual<V> divide(Dual<V> top, Dual<V> bottom) {
    const V inverse = Math::divide(V{} + 1.0f, bottom.value);
    return top * chained(bottom, inverse, -inverse * inverse);
  }
};

// The quotient rule would divide one infinite exponential by another.
template <typename Math, typename V>
MOE_FUNC Dual<V> gated_by(Dual<V> value, Dual<V> argument) {
  const V sigmoid = gated_by<typename Math::Plain>(V{} + 1.0f, argument.value);
  return value * chained(argument, sigmoid, sigmoid * (1.0f - sigmoid));
}

template <typename Function, typename Math, typename V>
MOE_FUNC Dual<V> with_slopes(V gate, V up, ActivationParams p) {
  return Function::template of<DualMath<Math>>(Dual<V>{gate, V{} + 1.0f, V{}},
                                               Dual<V>{up, V{}, V{} + 1.0f}, p);
}

}  // namespace moe
