// The matmul for a few tokens: no sort, and the weighted sum over a token's experts on the spot.
#include "metal/matmul/dots.h"
#include "metal/matmul/operands.h"

namespace moe {

// A threadgroup computes kRowsPerSimd weight rows' worth of one output row.
template <typename P>
[[kernel]] void gemv(MOE_MATMUL_OPERANDS(typename P::X), const device uchar* weights [[buffer(14)]],
                     device typename P::Out* out [[buffer(15)]],
                     const constant GemvParams& params [[buffer(16)]],
                     uint3 group [[threadgroup_position_in_grid]],
                     uint simd [[simdgroup_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]]) {
  using Lane = Dots<P, 1>;
  constexpr int kColumns = kRowsPerSimd / P::kProjections;
  MOE_THREADGROUP_VARIABLE float shares[kMostGemvSimds * kRowsPerSimd];

  const MatmulParams p = params.matmul;
  const Slots slots{ids, source_ids, expert_map, p.slots};
  const Quotient place = divided(flat_position(group), ceil_div(p.N, kColumns));
  if (place.whole * p.slots_per_output >= p.slots.count) return;
  const int first_column = place.rest * kColumns;
  const int lane_column = Lane::first_column(int(lane));
  const int part = int(simd) % params.split_k;

  // Every step before the activation is linear, so each lane finishes and weights its own share.
  float up_total[Lane::kColumns] = {};
  float gate_total[Lane::kColumns] = {};
  const bool adds_bias = part == 0 && lane % kLanesPerRow == 0;
  for (int j = int(simd) / params.split_k; j < p.slots_per_output; j += params.split_slots) {
    const int slot = int(place.whole) * p.slots_per_output + j;
    const int expert = slots.expert(slot);
    if (expert < 0) continue;
    const auto up = P::template matrix<typename P::Up>(MOE_PROJECTION(up, p), expert, p.K, p.N);
    const auto gate =
        P::template matrix<typename P::Gate>(MOE_PROJECTION(gate, p), expert, p.K, p.N);
    const float weight = routing_weight(weights, p.weight_type, slot);

    Lane dots;
    dots.rows[0] = P::row_of(x, slots.x_row(slot), p.K);
    dots.run(up, gate, first_column + lane_column, part, params.split_k, int(lane));
    MOE_UNROLL
    for (int c = 0; c < Lane::kColumns; c++) {
      const int column = min(first_column + lane_column + c, p.N - 1);
      up_total[c] += weight * up.finish(column).share(dots.up.sums[0][c], adds_bias);
      if (P::kGated) gate_total[c] += gate.finish(column).share(dots.gate.sums[0][c], adds_bias);
    }
  }

  threadgroup float* own = shares + simd * kRowsPerSimd + lane_column;
  MOE_UNROLL
  for (int c = 0; c < Lane::kColumns; c++) {
    const float up_sum = sum_along_row(up_total[c]);
    const float gate_sum = P::kGated ? sum_along_row(gate_total[c]) : 0.0f;
    if (lane % kLanesPerRow != 0) continue;
    own[c] = up_sum;
    if (P::kGated) own[kColumns + c] = gate_sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const int column = first_column + int(lane);
  if (simd != 0 || int(lane) >= kColumns || column >= p.N) return;
  float up_sum = 0.0f;
  float gate_sum = 0.0f;
  for (int s = 0; s < params.split_slots * params.split_k; s++) {
    up_sum += shares[s * kRowsPerSimd + int(lane)];
    if (P::kGated) gate_sum += shares[s * kRowsPerSimd + kColumns + int(lane)];
  }
  out[place.whole * p.N + column] = P::output(gate_sum, up_sum, p.activation);
}

}  // namespace moe
