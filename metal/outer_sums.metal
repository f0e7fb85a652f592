// The gradient of an adapter's matrix: for each expert, a sum of outer products over its slots.
#include "metal/common.h"
#include "portable/gradient_params.h"
#include "portable/tiles.h"

namespace moe {

// The table's tiles are in the order of their experts, with the empty ones last.
MOE_FUNC RowTile first_tile_of(int expert, const device RowTile* table, int count) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    if (uint(table[middle].expert) < uint(expert)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (low < count && table[low].expert == expert) return table[low];
  return RowTile{expert, 0, 0, 0};
}

// A lane takes four adjacent columns of `wide`, and the SIMD groups take the slots in turn.
template <typename Wide, typename Out>
[[kernel]] void outer_sums(const device Wide* wide [[buffer(0)]],
                           const device float* thin [[buffer(1)]],
                           const device uchar* weights [[buffer(2)]],
                           const device RowTile* table [[buffer(3)]],
                           const device uint* ids [[buffer(4)]], device Out* out [[buffer(5)]],
                           const constant OuterSumsParams& params [[buffer(6)]],
                           uint3 group [[threadgroup_position_in_grid]],
                           uint simd [[simdgroup_index_in_threadgroup]],
                           uint lane [[thread_index_in_simdgroup]]) {
  constexpr int kSimds = kGradientThreads / kSimdSize;
  constexpr int kWidth = kOuterWide / kSimdSize;
  // One word of padding spreads a column over the memory banks.
  constexpr int kStride = kOuterWide + 1;
  MOE_THREADGROUP_VARIABLE float shares[kSimds * kOuterThin * kStride];
  MOE_THREADGROUP_VARIABLE int wide_rows[kGradientThreads];

  const OuterSumsParams p = params;
  const Quotient across = divided(flat_position(group), ceil_div(p.wide, kOuterWide));
  const Quotient down = divided(across.whole, ceil_div(p.thin, kOuterThin));
  if (down.whole >= p.experts) return;
  const int first_i = down.rest * kOuterThin;
  const int first_j = across.rest * kOuterWide;
  const RowTile own = first_tile_of(int(down.whole), table, p.row_tiles);
  const device int* slots =
      reinterpret_cast<const device int*>(table + p.row_tiles) + own.first_row;

  // Rows and columns past the edge repeat the last ones, and are not stored.
  float sums[kOuterThin][kWidth] = {};
  wide += min(first_j + int(lane) * kWidth, p.wide - kWidth);
  // One expert may have most of the slots, and each takes two trips to memory. So all threads look
  // up a slot each, and then a batch of rows is in flight at once.
  constexpr int kBatch = 8;
  const int thread_index = int(simd * kSimdSize + lane);
  threadgroup float* factors = shares;
  for (int first = 0; first < own.rows; first += kGradientThreads) {
    const int count = min(kGradientThreads, own.rows - first);
    const int slot = slots[first + min(thread_index, count - 1)];
    wide_rows[thread_index] = slot / p.slots_per_wide_row;
    const float weight = routing_weight(weights, p.weight_type, slot);
    const device float* given = thin + long(slot) * p.thin_stride + p.first_thin;
    MOE_UNROLL
    for (int i = 0; i < kOuterThin; i++) {
      factors[thread_index * kOuterThin + i] = weight * given[min(first_i + i, p.thin - 1)];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (int row = int(simd); row < count; row += kBatch * kSimds) {
      Elements<Wide, kWidth> values[kBatch];
      MOE_UNROLL
      for (int b = 0; b < kBatch; b++)
        values[b].load(wide + long(wide_rows[row + b * kSimds]) * p.wide);
      MOE_UNROLL
      for (int b = 0; b < kBatch; b++) {
        if (row + b * kSimds >= count) continue;
        MOE_UNROLL
        for (int i = 0; i < kOuterThin; i++) {
          const float factor = factors[(row + b * kSimds) * kOuterThin + i];
          MOE_UNROLL
          for (int j = 0; j < kWidth; j++) sums[i][j] = fma(factor, values[b].at(j), sums[i][j]);
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  MOE_UNROLL
  for (int i = 0; i < kOuterThin; i++) {
    MOE_UNROLL
    for (int j = 0; j < kWidth; j++) {
      shares[(int(simd) * kOuterThin + i) * kStride + int(lane) * kWidth + j] = sums[i][j];
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  out += down.whole * p.thin * p.wide;
  for (int at = thread_index; at < kOuterThin * kOuterWide; at += kGradientThreads) {
    const int i = p.is_transposed != 0 ? at % kOuterThin : at / kOuterWide;
    const int j = p.is_transposed != 0 ? at / kOuterThin : at % kOuterWide;
    if (first_i + i >= p.thin || first_j + j >= p.wide) continue;
    float sum = 0.0f;
    for (int s = 0; s < kSimds; s++) sum += shares[(s * kOuterThin + i) * kStride + j];
    const long place = p.is_transposed != 0 ? long(first_j + j) * p.thin + first_i + i
                                            : long(first_i + i) * p.wide + first_j + j;
    out[place] = static_cast<Out>(p.scale * sum);
  }
}

}  // namespace moe
