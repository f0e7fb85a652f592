// Sums each token's rows, weighted or not, in ascending order of slot.
#include "metal/common.h"
#include "metal/portable/routing_params.h"

namespace moe {

// A thread takes `Width` adjacent columns of one token: 8 if rows are aligned for that, else 1.
template <typename T, typename Out, int Width>
[[kernel]] void unpermute(const device T* rows [[buffer(0)]],
                          const device uint* slot_to_row [[buffer(1)]],
                          const device uchar* weights [[buffer(2)]], device Out* out [[buffer(3)]],
                          const constant UnpermuteParams& params [[buffer(4)]],
                          uint3 group [[threadgroup_position_in_grid]],
                          uint simd [[simdgroup_index_in_threadgroup]],
                          uint lane [[thread_index_in_simdgroup]]) {
  const UnpermuteParams p = params;
  const long position = flat_position(group) * kRowThreads + long(simd * kSimdSize + lane);
  const Quotient place = divided(position, p.columns / Width);
  if (place.whole >= p.tokens) return;
  const int column = place.rest * Width;

  float sums[Width] = {};
  for (int j = 0; j < p.slots_per_token; j++) {
    const int slot = int(place.whole) * p.slots_per_token + j;
    const int row = checked_id(slot_to_row, 1, slot, p.rows_are_slots != 0 ? 0x7FFFFFFF : p.rows);
    if (row < 0) continue;
    const float weight =
        p.weight_type == Element::none ? 1.0f : read_float(weights, p.weight_type, size_t(slot));
    const device T* from = rows + size_t(p.rows_are_slots != 0 ? slot : row) * size_t(p.columns);
    float values[Width];
    load_floats<T, Width>(from + column, values);
    MOE_UNROLL
    for (int i = 0; i < Width; i++) sums[i] = fma(weight, values[i], sums[i]);
  }
  store_floats<Out, Width>(sums, out + place.whole * p.columns + column);
}

}  // namespace moe
