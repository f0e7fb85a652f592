// What the FP8 casts learn at run time, and the arithmetic that every engine must do alike.
#pragma once

#include "portable/activations.h"
#include "portable/minifloat.h"
#include "portable/slots.h"

namespace moe {

MOE_CONSTANT float kLargestE4m3 = 448.0f;
MOE_CONSTANT float kLeastMaximum = 1e-4f;
// Columns that share a scale in FP8 input.
MOE_CONSTANT int kInputGroup = 128;

// A threadgroup is kCastDown rows of kCastAcross threads. A thread takes a pack of adjacent columns
// in each of several rows.
MOE_CONSTANT int kCastAcross = 16;
MOE_CONSTANT int kCastDown = 16;
MOE_CONSTANT int kCastThreads = kCastAcross * kCastDown;
MOE_CONSTANT int kCastPack = 8;
MOE_CONSTANT int kCastTile = kCastAcross * kCastPack;
MOE_CONSTANT int kFlatTurns = 4;
MOE_CONSTANT int kTallTurns = kCastTile / kCastDown;

// A block too large for one threadgroup is measured in parts, and then encoded in parts.
enum class CastStage : int { whole, measure, encode };

struct CastParams {
  int rows;     // Of the codes.
  int columns;  // Of the codes. With SwiGLU, x has twice as many.
  int sources;  // Rows of x.
  int has_table;
  int block_rows;
  int block_columns;
  int round_scales;
  CastStage stage;
  int part_rows;  // Rows that are taken together: a block's, or 1 in the encode stage.
  int across;     // cast_any only: a block's threads along a row,
  int beside;     // and the blocks of a threadgroup.
};

struct CastBackParams {
  int rows;
  int columns;
  int block_rows;
  int block_columns;
  int blocks_across;  // Scales in a row. With 0 there are none, and the codes are only widened.
};

// The row of x that a row of codes is made from, or -1 for zeros.
MOE_FUNC int source_row(const MOE_DEVICE uint32_t* table, int row, CastParams p) {
  // With no branch on the row, a thread's loads from the table are in flight together.
  const int inside = row < p.rows ? row : p.rows - 1;
  const int source = p.has_table != 0 ? checked_id(table, 1, inside, p.sources) : inside;
  return row < p.rows ? source : -1;
}

struct BlockScale {
  float scale;
  float multiplier;
};

// Math::divide must round correctly: neither quotient can be had from the other.
template <typename Math>
MOE_FUNC BlockScale block_scale(float largest, bool round_scales) {
  const float bounded = at_least(largest, kLeastMaximum);
  const float scale = Math::divide(bounded, kLargestE4m3);
  if (!round_scales) return BlockScale{scale, Math::divide(kLargestE4m3, bounded)};
  const uint32_t power = (bits_of(scale) + 0x007FFFFFu) & 0x7F800000u;
  return BlockScale{float_from_bits(power), float_from_bits(0x7F000000u - power)};
}

template <typename Math, typename V>
MOE_FUNC V swiglu(V gate, V up) {
  return gated_by<Math>(gate, gate) * up;
}

// Rounds to nearest, ties to even, and saturates. V is float or a vector of floats, and U holds
// its bits. No step makes a subnormal, and a subnormal input gives zero whether flushed or not.
template <typename U, typename V>
MOE_FUNC U to_e4m3(V value) {
  const U bits = MOE_BIT_CAST(U, value);
  const U unsigned_bits = bits & 0x7FFFFFFFu;
  const V magnitude = at_most(MOE_BIT_CAST(V, unsigned_bits), kLargestE4m3);
  // Floats 2^20 times as large are as far apart as the codes, so adding one of them rounds.
  const U exponent = MOE_BIT_CAST(U, at_least(magnitude, 0.015625f)) & 0x7F800000u;
  const U rounder = exponent + (20u << 23);
  const U steps = MOE_BIT_CAST(U, magnitude + MOE_BIT_CAST(V, rounder)) - rounder;
  const U code = (steps + (exponent >> 20) - (121u << 3)) | ((bits >> 24) & 0x80u);
  return unsigned_bits > 0x7F800000u ? U{} + 0x7Fu : code;
}

}  // namespace moe
