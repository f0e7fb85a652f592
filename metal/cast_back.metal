// e4m3 codes times their blocks' scales, rounded once.
#include "metal/cast/codes.h"

namespace moe {

// `Count` divides a row.
template <typename Out, int Count>
[[kernel]] void cast_back(const device uchar* codes [[buffer(0)]],
                          const device float* scales [[buffer(1)]], device Out* out [[buffer(2)]],
                          const constant CastBackParams& params [[buffer(3)]],
                          uint3 group [[threadgroup_position_in_grid]],
                          uint simd [[simdgroup_index_in_threadgroup]],
                          uint lane [[thread_index_in_simdgroup]]) {
  const CastBackParams p = params;
  const uint thread_index = simd * kSimdSize + lane;
  const Quotient tile = divided(flat_position(group), ceil_div(p.columns, kCastAcross * Count));
  const long top = (tile.whole * kCastDown + long(thread_index / kCastAcross)) * kTallTurns;
  const int column = (tile.rest * kCastAcross + int(thread_index % kCastAcross)) * Count;
  if (top >= p.rows || column >= p.columns) return;
  const int rows = min(int(kTallTurns), p.rows - int(top));
  const size_t first = size_t(top) * size_t(p.columns) + size_t(column);

  // Scales are loaded with the codes, so that the two waits overlap.
  const bool shares_scale = p.block_columns % Count == 0;
  const uint block_column = uint(column) / uint(p.block_columns);
  Codes<Count> runs[kTallTurns] = {};
  float run_scales[kTallTurns] = {};
  MOE_UNROLL
  for (int turn = 0; turn < kTallTurns; turn++) {
    if (turn >= rows) continue;
    runs[turn].load(codes + first + size_t(turn) * size_t(p.columns));
    const size_t block_row = uint(top + turn) / uint(p.block_rows);
    run_scales[turn] =
        p.blocks_across == 0 ? 1.0f : scales[block_row * size_t(p.blocks_across) + block_column];
  }

  float own[Count] = {};
  MOE_UNROLL
  for (int turn = 0; turn < kTallTurns; turn++) {
    if (turn >= rows) continue;
    const uint row = uint(top + turn);
    if (shares_scale) {
      MOE_UNROLL
      for (int i = 0; i < Count; i++) own[i] = run_scales[turn];
    } else if (turn == 0 || row % uint(p.block_rows) == 0) {
      const device float* line =
          scales + size_t(row / uint(p.block_rows)) * size_t(p.blocks_across);
      MOE_UNROLL
      for (int i = 0; i < Count; i++) own[i] = line[uint(column + i) / uint(p.block_columns)];
    }
    float values[Count];
    MOE_UNROLL
    for (int i = 0; i < Count; i++) values[i] = runs[turn].at(i, own[i]);
    store_floats<Out, Count>(values, out + first + size_t(turn) * size_t(p.columns));
  }
}

}  // namespace moe
