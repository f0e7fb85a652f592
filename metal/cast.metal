// Floating point to e4m3 codes, with a scale for each block. The first two kernels hold a tile in
// registers and read x once. The last takes blocks of any shape, and reads each twice.
#include "metal/cast/input.h"

// clang-format off
#define MOE_CAST_OPERANDS(X)                           \
  const device X* x [[buffer(0)]],                     \
  const device float* x_scales [[buffer(1)]],          \
  const device uint* table [[buffer(2)]],              \
  const device float* maxima [[buffer(3)]]
// clang-format on

namespace moe {

struct ExactMath {
  MOE_FUNC static float divide(float top, float bottom) { return precise::divide(top, bottom); }
};

// Adding 0 * value turns an infinity into NaN, and fmax passes over NaN. Its fast variant need not.
MOE_FUNC float finite_maximum(float largest, float value) {
  return precise::fmax(largest, fabs(fma(value, 0.0f, value)));
}

// Over each aligned set of `lanes` lanes, a power of two.
template <int Count>
MOE_FUNC void maxima_across(thread float* largest, int lanes) {
  MOE_UNROLL
  for (ushort mask = 1; mask < kSimdSize; mask *= 2) {
    if (mask >= lanes) break;
    MOE_UNROLL
    for (int i = 0; i < Count; i++)
      largest[i] = precise::fmax(largest[i], simd_shuffle_xor(largest[i], mask));
  }
}

// A thread's share of a tile: one pack of columns in `Turns` adjacent rows.
template <typename X, bool Gated, int Turns>
struct TileShare {
  InputPack<X, Gated, kCastPack> packs[Turns];
  int row;
  int column;

  MOE_FUNC void load(const device X* x, const device float* x_scales, const device uint* table,
                     Quotient tile, uint thread_index, CastParams p) thread {
    row = (int(tile.whole) * kCastDown + int(thread_index / kCastAcross)) * Turns;
    column = tile.rest * kCastTile + int(thread_index % kCastAcross) * kCastPack;
    // Each loop's loads are in flight together.
    int sources[Turns];
    MOE_UNROLL
    for (int turn = 0; turn < Turns; turn++) sources[turn] = source_row(table, row + turn, p);
    MOE_UNROLL
    for (int turn = 0; turn < Turns; turn++) {
      packs[turn].load(x, x_scales, sources[turn], column, p.columns);
    }
  }

  MOE_FUNC bool has(int turn, CastParams p) const thread {
    return row + turn < p.rows && column < p.columns;
  }

  MOE_FUNC void store(int turn, const thread float* values, device uchar* codes,
                      CastParams p) const thread {
    store_codes<kCastPack>(values, codes + index_of(row + turn, p.columns, column));
  }
};

// Blocks of one row, whose width is a power of two from kCastPack to kCastTile.
template <typename X, bool Gated>
[[kernel]] void cast_flat(MOE_CAST_OPERANDS(X), device uchar* codes [[buffer(4)]],
                          device float* scales [[buffer(5)]],
                          const constant CastParams& params [[buffer(6)]],
                          uint3 group [[threadgroup_position_in_grid]],
                          uint simd [[simdgroup_index_in_threadgroup]],
                          uint lane [[thread_index_in_simdgroup]]) {
  const CastParams p = params;
  const Quotient tile = divided(flat_position(group), ceil_div(p.columns, kCastTile));
  if (tile.whole * (kCastDown * kFlatTurns) >= p.rows) return;
  TileShare<X, Gated, kFlatTurns> share = {};
  share.load(x, x_scales, table, tile, simd * kSimdSize + lane, p);

  const uint shift = popcount(uint(p.block_columns - 1));
  const int blocks_across = ((p.columns - 1) >> shift) + 1;
  float values[kFlatTurns][kCastPack];
  float largest[kFlatTurns] = {};
  MOE_UNROLL
  for (int turn = 0; turn < kFlatTurns; turn++) {
    MOE_UNROLL
    for (int i = 0; i < kCastPack; i++) {
      values[turn][i] = share.packs[turn].at(i);
      largest[turn] = finite_maximum(largest[turn], values[turn][i]);
    }
  }
  maxima_across<kFlatTurns>(largest, p.block_columns / kCastPack);

  MOE_UNROLL
  for (int turn = 0; turn < kFlatTurns; turn++) {
    if (!share.has(turn, p)) continue;
    const BlockScale block = block_scale<ExactMath>(largest[turn], p.round_scales != 0);
    MOE_UNROLL
    for (int i = 0; i < kCastPack; i++) values[turn][i] *= block.multiplier;
    share.store(turn, values[turn], codes, p);
    if ((share.column & (p.block_columns - 1)) == 0) {
      scales[index_of(share.row + turn, blocks_across, share.column >> shift)] = block.scale;
    }
  }
}

// Blocks whose sides are powers of two from kCastPack to kCastTile, or that are one column wide.
template <typename X, bool Gated>
[[kernel]] void cast_tall(MOE_CAST_OPERANDS(X), device uchar* codes [[buffer(4)]],
                          device float* scales [[buffer(5)]],
                          const constant CastParams& params [[buffer(6)]],
                          uint3 group [[threadgroup_position_in_grid]],
                          uint simd [[simdgroup_index_in_threadgroup]],
                          uint lane [[thread_index_in_simdgroup]]) {
  // A float for each column in each row of threads: first its maximum, and then its multiplier.
  MOE_THREADGROUP_VARIABLE uint4 exchange[kCastThreads * 2];
  const CastParams p = params;
  const uint thread_index = simd * kSimdSize + lane;
  const Quotient tile = divided(flat_position(group), ceil_div(p.columns, kCastTile));
  if (tile.whole * kCastTile >= p.rows) return;
  TileShare<X, Gated, kTallTurns> share = {};
  share.load(x, x_scales, table, tile, thread_index, p);

  float own[kCastPack] = {};
  MOE_UNROLL
  for (int turn = 0; turn < kTallTurns; turn++) {
    MOE_UNROLL
    for (int i = 0; i < kCastPack; i++) own[i] = finite_maximum(own[i], share.packs[turn].at(i));
  }
  if (p.block_columns > 1) {
    MOE_UNROLL
    for (int i = 1; i < kCastPack; i++) own[0] = precise::fmax(own[0], own[i]);
    maxima_across<1>(own, p.block_columns / kCastPack);
    MOE_UNROLL
    for (int i = 1; i < kCastPack; i++) own[i] = own[0];
  }
  exchange[2 * thread_index] = packed<float>(own);
  exchange[2 * thread_index + 1] = packed<float>(own + 4);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // One thread finishes each column of each row of blocks.
  threadgroup float* by_column = reinterpret_cast<threadgroup float*>(exchange);
  const int depth = p.block_rows / kTallTurns;
  const int within = int(thread_index % kCastTile);
  const int column = tile.rest * kCastTile + within;
  const uint row_shift = popcount(uint(p.block_rows - 1));
  const uint column_shift = popcount(uint(p.block_columns - 1));
  const int blocks_across = ((p.columns - 1) >> column_shift) + 1;
  for (int top = int(thread_index / kCastTile) * depth; top < kCastDown;
       top += kCastThreads / kCastTile * depth) {
    float largest = 0.0f;
    for (int down = top; down < top + depth; down++) {
      largest = precise::fmax(largest, by_column[down * kCastTile + within]);
    }
    const BlockScale block = block_scale<ExactMath>(largest, p.round_scales != 0);
    by_column[top * kCastTile + within] = block.multiplier;
    const int row = int(tile.whole) * kCastTile + top * kTallTurns;
    if (row < p.rows && column < p.columns && (column & (p.block_columns - 1)) == 0) {
      scales[index_of(row >> row_shift, blocks_across, column >> column_shift)] = block.scale;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const int own_top = int(thread_index / kCastAcross) & -depth;
  MOE_UNROLL
  for (int i = 0; i < kCastPack; i++) {
    own[i] = by_column[own_top * kCastTile + int(thread_index % kCastAcross) * kCastPack + i];
  }
  MOE_UNROLL
  for (int turn = 0; turn < kTallTurns; turn++) {
    float values[kCastPack];
    MOE_UNROLL
    for (int i = 0; i < kCastPack; i++) values[i] = share.packs[turn].at(i) * own[i];
    if (share.has(turn, p)) share.store(turn, values, codes, p);
  }
}

// `Count` divides a row and a block's width. Threads run along a block's row first, then over
// neighbouring blocks, and then down, so that narrow blocks still read adjacent memory.
template <typename X, bool Gated, int Count>
[[kernel]] void cast_any(MOE_CAST_OPERANDS(X), device uchar* codes [[buffer(4)]],
                         device float* scales [[buffer(5)]],
                         const constant CastParams& params [[buffer(6)]],
                         uint3 group [[threadgroup_position_in_grid]],
                         uint simd [[simdgroup_index_in_threadgroup]],
                         uint lane [[thread_index_in_simdgroup]]) {
  MOE_THREADGROUP_VARIABLE float exchange[kCastThreads];
  const CastParams p = params;
  const int thread_index = int(simd * kSimdSize + lane);
  const int layer = p.across * p.beside;
  const int neighbour = thread_index % layer / p.across;
  const int blocks_across = ceil_div(p.columns, p.block_columns);
  const Quotient part = divided(flat_position(group) * p.beside + neighbour, blocks_across);
  const bool exists = part.whole * p.part_rows < p.rows;
  const int top = exists ? int(part.whole) * p.part_rows : p.rows;
  const int bottom = top + min(p.part_rows, p.rows - top);
  const int left = part.rest * p.block_columns;
  const int right = left + min(p.block_columns, p.columns - left);
  const int first_row = top + thread_index / layer;
  const int first_column = left + thread_index % p.across * Count;
  const size_t block_index = index_of(top / p.block_rows, blocks_across, part.rest);

  float largest = 0.0f;
  if (p.stage != CastStage::encode) {
    for (int row = first_row; row < bottom; row += kCastThreads / layer) {
      const int source = source_row(table, row, p);
      for (int column = first_column; column < right; column += p.across * Count) {
        InputPack<X, Gated, Count> pack = {};
        pack.load(x, x_scales, source, column, p.columns);
        MOE_UNROLL
        for (int i = 0; i < Count; i++) largest = finite_maximum(largest, pack.at(i));
      }
    }
    maxima_across<1>(&largest, p.across);
    exchange[thread_index] = largest;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int first = neighbour * p.across; first < kCastThreads; first += layer) {
      for (int at = first; at < first + p.across; at += kSimdSize)
        largest = precise::fmax(largest, exchange[at]);
    }
  }
  if (!exists) return;
  if (p.stage == CastStage::encode) largest = maxima[block_index];

  const BlockScale block = block_scale<ExactMath>(largest, p.round_scales != 0);
  if (first_row == top && first_column == left && top % p.block_rows == 0) {
    scales[block_index] = p.stage == CastStage::measure ? largest : block.scale;
  }
  if (p.stage == CastStage::measure) return;
  for (int row = first_row; row < bottom; row += kCastThreads / layer) {
    const int source = source_row(table, row, p);
    for (int column = first_column; column < right; column += p.across * Count) {
      InputPack<X, Gated, Count> pack = {};
      pack.load(x, x_scales, source, column, p.columns);
      float values[Count];
      MOE_UNROLL
      for (int i = 0; i < Count; i++) values[i] = pack.at(i) * block.multiplier;
      store_codes<Count>(values, codes + index_of(row, p.columns, column));
    }
  }
}

}  // namespace moe
