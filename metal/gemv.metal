// The matmul for a few tokens: no sort, and the weighted sum over a token's experts on the spot.
#include "metal/matmul/dots.h"
#include "metal/matmul/operands.h"

namespace moe {

// A threadgroup computes kRowsPerSimd weight rows' worth of one output row.
template <typename P>
[[kernel]] void gemv(MOE_MATMUL_OPERANDS(typename P::X),
                     const device uchar* row_scales [[buffer(18)]],
                     device typename P::Out* out [[buffer(19)]],
                     const constant GemvParams& params [[buffer(20)]],
                     uint3 group [[threadgroup_position_in_grid]],
                     uint simd [[simdgroup_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]]) {
  using Lane = Dots<P, 1>;
  constexpr int kColumns = kRowsPerSimd / P::kProjections;
  MOE_THREADGROUP_VARIABLE float shares[kMostGemvSimds * kRowsPerSimd];

  const MatmulParams p = params.matmul;
  const Slots slots{ids, source_ids, expert_map, p.slots};
  const Adapters adapters = MOE_ADAPTERS(p);
  // Neighbouring threadgroups take the same columns, so tokens that share an expert find it in
  // cache.
  const Quotient place = divided(flat_position(group), p.slots.count / p.slots_per_output);
  if (place.whole * kColumns >= p.N) return;
  const int output = place.rest;
  const int first_column = int(place.whole) * kColumns;
  const int lane_column = first_column + Lane::first_column(int(lane));
  const int split = int(simd) % params.split_k;

  // Every step before the activation is linear, so each lane finishes and scales its own share.
  float totals[kRowsPerLane] = {};
  const bool adds_bias = split == 0 && lane % kLanesPerRow == 0;
  for (int j = int(simd) / params.split_k; j < p.slots_per_output; j += params.split_slots) {
    const int slot = output * p.slots_per_output + j;
    const int expert = slots.expert(slot);
    if (expert < 0) continue;
    const Matrix own = P::either(P::matrix(MOE_PROJECTION(up, p), expert, p.K, p.N),
                                 P::matrix(MOE_PROJECTION(gate, p), expert, p.K, p.N),
                                 Lane::takes_gate(int(lane)));
    const float row_scale = routing_weight(row_scales, p.row_scale_type, slot);

    Lane dots;
    dots.rows[0] = P::row_of(x, slots.x_row(slot), p.K);
    dots.run(own, lane_column, split, params.split_k, int(lane));
    MOE_UNROLL
    for (int r = 0; r < kRowsPerLane; r++) {
      const Finish finish = own.finish(min(lane_column + r, p.N - 1));
      float share = finish.share(dots.sums[0][r], adds_bias);
      if (P::kHasLora && adds_bias) {
        share = P::with_lora(share, adapters, Lane::takes_gate(int(lane)), adapters.expert(slot),
                             slot, lane_column + r);
      }
      totals[r] += row_scale * share;
    }
  }

  MOE_UNROLL
  for (int r = 0; r < kRowsPerLane; r++) {
    const float sum = sum_along_row(totals[r]);
    if (lane % kLanesPerRow != 0) continue;
    shares[simd * kRowsPerSimd + lane / kLanesPerRow * kRowsPerLane + r] = sum;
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
  P::write(out + long(output) * P::out_width(p.N) + column, p.N, gate_sum, up_sum, p.activation);
}

}  // namespace moe
