// The matmul for a few rows with no transpose, where each weight row spans the output's columns.
#include "metal/matmul/operands.h"
#include "portable/tiles.h"

namespace moe {

// A threadgroup computes kGevmColumns columns of one row. Four lanes lie across them, and all
// the other lanes and SIMD groups split K.
template <typename P>
[[kernel]] void gevm(MOE_MATMUL_OPERANDS(typename P::X),
                     const device uchar* row_scales [[buffer(18)]],
                     device typename P::Out* out [[buffer(19)]],
                     const constant GemvParams& params [[buffer(20)]],
                     uint3 group [[threadgroup_position_in_grid]],
                     uint simd [[simdgroup_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]]) {
  using F = typename P::Up;
  constexpr int kPack = 16;
  constexpr int kAcross = kGevmColumns / kPack;
  MOE_THREADGROUP_VARIABLE float shares[kMostGemvSimds * kGevmColumns];

  const MatmulParams p = params.matmul;
  const Slots slots{ids, source_ids, expert_map, p.slots};
  const Adapters adapters = MOE_ADAPTERS(p);
  const Quotient place = divided(flat_position(group), ceil_div(p.N, kGevmColumns));
  if (place.whole >= p.slots.count) return;
  const int slot = int(place.whole);
  const int expert = slots.expert(slot);
  const Matrix matrix = P::matrix(MOE_PROJECTION(up, p), expert, p.K, p.N);
  const int thread_index = int(simd * kSimdSize + lane);
  const int threads = params.split_k * kSimdSize;
  const int lane_column = thread_index % kAcross * kPack;
  const int position = place.rest * kGevmColumns + lane_column;

  float sums[kPack] = {};
  if (expert >= 0 && position < p.N) {
    const device typename P::X* row = P::row_of(x, slots.x_row(slot), p.K);
    for (int k = thread_index / kAcross; k < p.K; k += threads / kAcross) {
      float weights[kPack];
      matrix.row<F>(k).template dequantize<kPack>(position, weights);
      const float value = float(row[k]);
      MOE_UNROLL
      for (int i = 0; i < kPack; i++) sums[i] = fma(weights[i], value, sums[i]);
    }
  }

  MOE_UNROLL
  for (int i = 0; i < kPack; i++) {
    MOE_UNROLL
    for (ushort mask = kAcross; mask < kSimdSize; mask *= 2) {
      sums[i] += simd_shuffle_xor(sums[i], mask);
    }
    if (int(lane) < kAcross) shares[int(simd) * kGevmColumns + lane_column + i] = sums[i];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int c = thread_index; c < kGevmColumns; c += threads) {
    const int column = place.rest * kGevmColumns + c;
    if (column >= p.N) return;
    float sum = 0.0f;
    for (int s = 0; s < params.split_k; s++) sum += shares[s * kGevmColumns + c];
    if (expert >= 0) sum = matrix.finish(column).of(sum);
    if (P::kHasLora && expert >= 0)
      sum = P::with_lora(sum, adapters, false, adapters.expert(slot), slot, column);
    out[place.whole * p.N + column] = P::output(0.0f, sum, p.activation);
  }
}

}  // namespace moe
