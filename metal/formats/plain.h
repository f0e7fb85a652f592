// Weights that are not quantized.
#pragma once

#include "metal/matmul/format.h"

namespace moe {
namespace codes {

template <typename T>
struct plain {
  static MOE_CONSTANT int kBits = 8 * sizeof(T);
  static MOE_CONSTANT bool kHasBias = false;
  static MOE_CONSTANT int kDistance = 1;
  static MOE_CONSTANT float kGain = 1.0f;

  MOE_FUNC static constexpr float gain(int) { return kGain; }

  MOE_FUNC static Pair pair(const thread uint* words, int i) {
    return Pair{unpacked<T>(words, i), unpacked<T>(words, i + 1)};
  }
};

}  // namespace codes
}  // namespace moe
