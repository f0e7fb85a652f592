// LoRA's second matmul, which is so shallow that the epilogue takes it.
#pragma once

#include "metal/common.h"

namespace moe {

struct Adapters {
  // Each slot's expert among the adapters. It differs from that of the weights if those are cached.
  const device uint* ids;
  const device float* rows;  // For each slot, the gate's A x and then up's.
  const device uchar* up;
  const device uchar* gate;
  float up_scale;
  float gate_scale;
  int id_words;
  int N;

  MOE_FUNC int expert(int slot) const thread { return int(ids[size_t(slot) * size_t(id_words)]); }
};

// A rank of 0 is no adapter. B lies as the weights do: [N, rank] if they are transposed, and
// otherwise [rank, N].
template <typename T, int UpRank, int GateRank>
struct Lora {
  using Type = T;
  static MOE_CONSTANT int kUpRank = UpRank;
  static MOE_CONSTANT int kGateRank = GateRank;
  static MOE_CONSTANT int kRanks = UpRank + GateRank;
  static MOE_CONSTANT int kWidth = UpRank % 4 == 0 && GateRank % 4 == 0 ? 4 : 1;

  template <int Rank, bool Transpose>
  MOE_FUNC static float dot(const device uchar* stack, int expert, int column, int N,
                            const device float* z) {
    const device T* b =
        reinterpret_cast<const device T*>(stack) + size_t(expert) * size_t(N) * Rank;
    float sum = 0.0f;
    if constexpr (Transpose && kWidth == 4) {
      for (int j = 0; j < Rank; j += 4) {
        float left[4], right[4];
        load_floats<T, 4>(b + size_t(column) * Rank + j, left);
        load_floats<float, 4>(z + j, right);
        MOE_UNROLL
        for (int i = 0; i < 4; i++) sum = fma(left[i], right[i], sum);
      }
    } else {
      for (int j = 0; j < Rank; j++) {
        const size_t at = Transpose ? size_t(column) * Rank + j : size_t(j) * size_t(N) + column;
        sum = fma(float(b[at]), z[j], sum);
      }
    }
    return sum;
  }

  // A column past N repeats the last one.
  template <bool Transpose>
  MOE_FUNC static float added_to(float value, Adapters all, bool is_gate, int expert, int slot,
                                 int column) {
    if constexpr (kRanks != 0) {
      const device float* z = all.rows + size_t(slot) * kRanks + (is_gate ? 0 : GateRank);
      const device uchar* b = is_gate ? all.gate : all.up;
      const int inside = min(column, all.N - 1);
      const float sum = is_gate && GateRank != UpRank
                            ? dot<GateRank, Transpose>(b, expert, inside, all.N, z)
                            : dot<UpRank, Transpose>(b, expert, inside, all.N, z);
      value = fma(sum, is_gate ? all.gate_scale : all.up_scale, value);
    }
    return value;
  }
};

}  // namespace moe
