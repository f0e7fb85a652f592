// e4m3 codes times their blocks' scales, rounded once.
#include "metal/cast/codes.h"

namespace moe {

// Follows a column's scales down the rows, without dividing.
struct BlockWalk {
  const device float* scales;
  int within;

  MOE_FUNC void next_row(CastBackParams p) thread {
    if (++within < p.block_rows) return;
    within = 0;
    scales += p.blocks_across;
  }
};

// `Count` divides a row, and also a block's width unless that is 1.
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
  const size_t first = index_of(int(top), p.columns, column);

  const uint block_column = uint(column) / uint(p.block_columns);
  const uint block_row = uint(top) / uint(p.block_rows);
  const int first_within = int(top) - int(block_row) * p.block_rows;
  const device float* first_scales =
      scales + size_t(block_row) * size_t(p.blocks_across) + block_column;

  // Scales are loaded with the codes, so that the two waits overlap.
  Codes<Count> packs[kTallTurns] = {};
  float pack_scales[kTallTurns] = {};
  BlockWalk walk{first_scales, first_within};
  MOE_UNROLL
  for (int turn = 0; turn < kTallTurns; turn++, walk.next_row(p)) {
    if (turn >= rows) continue;
    packs[turn].load(codes + first + turn * p.columns);
    pack_scales[turn] = p.blocks_across == 0 ? 1.0f : walk.scales[0];
  }

  float own[Count] = {};
  walk = BlockWalk{first_scales, first_within};
  MOE_UNROLL
  for (int turn = 0; turn < kTallTurns; turn++, walk.next_row(p)) {
    if (turn >= rows) continue;
    if (turn == 0 || walk.within == 0) {
      MOE_UNROLL
      for (int i = 0; i < Count; i++) {
        own[i] = i > 0 && p.block_columns == 1 ? walk.scales[i] : pack_scales[turn];
      }
    }
    float values[Count];
    MOE_UNROLL
    for (int i = 0; i < Count; i++) values[i] = packs[turn].at(i, own[i]);
    store_floats<Out, Count>(values, out + first + turn * p.columns);
  }
}

}  // namespace moe
