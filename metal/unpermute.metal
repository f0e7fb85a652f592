// Sums each token's rows, weighted or not, in ascending order of slot.
#include "metal/common.h"
#include "portable/routing_params.h"

namespace moe {

// A thread takes `Width` adjacent columns of one token: 8 if rows are aligned for that, else 1.
template <typename T, typename Out, int Width>
[[kernel]] void unpermute(
    const device T* rows [[buffer(0)]], const device uint* table [[buffer(1)]],
    const device uchar* weights [[buffer(2)]], const device uint* expert_map [[buffer(3)]],
    device Out* out [[buffer(4)]], const constant UnpermuteParams& params [[buffer(5)]],
    uint3 group [[threadgroup_position_in_grid]], uint simd [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  const UnpermuteParams p = params;
  const long position = flat_position(group) * kRowThreads + long(simd * kSimdSize + lane);
  const Quotient place = divided(position, p.columns / Width);
  if (place.whole >= p.tokens) return;
  const int column = place.rest * Width;

  // A batch of rows is in flight at once, and their weights are fetched while they are.
  constexpr int kBatch = 4;
  float sums[Width] = {};
  for (int j = 0; j < p.slots_per_token; j += kBatch) {
    const int first = int(place.whole) * p.slots_per_token + j;
    int own_rows[kBatch];
    MOE_UNROLL
    for (int b = 0; b < kBatch; b++) {
      own_rows[b] = j + b < p.slots_per_token ? row_of_slot(table, expert_map, first + b, p) : -1;
    }
    Elements<T, Width> values[kBatch] = {};
    MOE_UNROLL
    for (int b = 0; b < kBatch; b++) {
      if (own_rows[b] >= 0) values[b].load(rows + long(own_rows[b]) * p.columns + column);
    }
    float own_weights[kBatch];
    MOE_UNROLL
    for (int b = 0; b < kBatch; b++) {
      own_weights[b] = own_rows[b] < 0 ? 0.0f : routing_weight(weights, p.weight_type, first + b);
    }
    MOE_UNROLL
    for (int b = 0; b < kBatch; b++) {
      MOE_UNROLL
      for (int i = 0; i < Width; i++) sums[i] = fma(own_weights[b], values[b].at(i), sums[i]);
    }
  }
  store_floats<Out, Width>(sums, out + place.whole * p.columns + column);
}

// Both gradients in one pass, with a SIMD group for each row: the row's own, and its weight's.
template <typename T, int Width>
[[kernel]] void unpermute_gradient(
    const device T* rows [[buffer(0)]], const device uint* row_to_slot [[buffer(1)]],
    const device uchar* weights [[buffer(2)]], const device T* cotangent [[buffer(3)]],
    device T* for_rows [[buffer(4)]], device float* for_weights [[buffer(5)]],
    const constant UnpermuteParams& params [[buffer(6)]],
    uint3 group [[threadgroup_position_in_grid]], uint simd [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  const UnpermuteParams p = params;
  const long row = flat_position(group) * (kRowThreads / kSimdSize) + long(simd);
  if (row >= p.rows) return;
  const int slot = checked_id(row_to_slot, 1, int(row), p.tokens * p.slots_per_token);
  const float weight = slot < 0 ? 0.0f : routing_weight(weights, p.weight_type, slot);

  float dot = 0.0f;
  for (int column = int(lane) * Width; column < p.columns; column += kSimdSize * Width) {
    Elements<T, Width> given = {};
    Elements<T, Width> own = {};
    if (slot >= 0) {
      given.load(cotangent + long(slot / p.slots_per_token) * p.columns + column);
      own.load(rows + row * p.columns + column);
    }
    float weighted[Width];
    MOE_UNROLL
    for (int i = 0; i < Width; i++) {
      dot = fma(given.at(i), own.at(i), dot);
      weighted[i] = weight * given.at(i);
    }
    store_floats<T, Width>(weighted, for_rows + row * p.columns + column);
  }
  dot = simd_sum(dot);
  if (lane == 0) for_weights[row] = dot;
}

}  // namespace moe
