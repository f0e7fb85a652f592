// The product for a few rows when the weights' lines run across the output (transpose=False).
#include "metal/portable/tiles.h"
#include "metal/product/operands.h"

namespace moe {

// A threadgroup computes kVecmatColumns columns of one row. Four lanes lie across them, and all
// the other lanes and SIMD groups split K.
template <typename P>
[[kernel]] void vecmat(MOE_PRODUCT_OPERANDS(typename P::X),
                       const device uchar* weights [[buffer(14)]],
                       device typename P::Out* out [[buffer(15)]],
                       const constant MatvecParams& params [[buffer(16)]],
                       uint3 group [[threadgroup_position_in_grid]],
                       uint simd [[simdgroup_index_in_threadgroup]],
                       uint lane [[thread_index_in_simdgroup]]) {
  using F = typename P::Up;
  constexpr int kRun = 16;
  constexpr int kAcross = kVecmatColumns / kRun;
  MOE_THREADGROUP_VARIABLE float shares[kMostMatvecSimds * kVecmatColumns];

  const ProductParams p = params.product;
  const Slots slots{ids, source_ids, expert_map, p.slots};
  const Quotient place = divided(flat_position(group), ceil_div(p.columns, kVecmatColumns));
  if (place.whole >= p.slots.count) return;
  const int slot = int(place.whole);
  const int expert = slots.expert(slot);
  const Matrix<F> matrix = P::template matrix<F>(MOE_PROJECTION(up, p), expert, p.inner, p.columns);
  const int thread_index = int(simd * kSimdSize + lane);
  const int threads = params.k_ways * kSimdSize;
  const int lane_column = thread_index % kAcross * kRun;
  const int position = place.rest * kVecmatColumns + lane_column;

  float sums[kRun] = {};
  if (expert >= 0 && position < p.columns) {
    const device typename P::X* row = P::row_of(x, slots.x_row(slot), p.inner);
    for (int k = thread_index / kAcross; k < p.inner; k += threads / kAcross) {
      const Line<F> line = matrix.line(k);
      uint words[(kRun * F::kBits + 31) / 32];
      line.template load<kRun>(position, words);
      const Scale scale = line.scale(position);
      const float value = float(row[k]);
      MOE_UNROLL
      for (int i = 0; i < kRun; i++) sums[i] = fma(F::decode(words, i, scale), value, sums[i]);
    }
  }

  MOE_UNROLL
  for (int i = 0; i < kRun; i++) {
    MOE_UNROLL
    for (ushort mask = kAcross; mask < kSimdSize; mask *= 2) {
      sums[i] += simd_shuffle_xor(sums[i], mask);
    }
    if (int(lane) < kAcross) shares[int(simd) * kVecmatColumns + lane_column + i] = sums[i];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int c = thread_index; c < kVecmatColumns; c += threads) {
    const int column = place.rest * kVecmatColumns + c;
    if (column >= p.columns) return;
    float sum = 0.0f;
    for (int s = 0; s < params.k_ways; s++) sum += shares[s * kVecmatColumns + c];
    if (expert >= 0) sum = matrix.finish(column).of(sum);
    out[place.whole * p.columns + column] = P::output(0.0f, sum, p.activation);
  }
}

}  // namespace moe
