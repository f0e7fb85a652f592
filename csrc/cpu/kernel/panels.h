// Decodes a panel: kPanelColumns columns of weights over a short stretch of K, small enough for the
// first-level cache, as [steps, kPanelVectors] operands whose lanes are columns.
#pragma once

#include "csrc/cpu/kernel/decoders.h"
#include "csrc/cpu/kernel/dots.h"
#include "csrc/cpu/kernel/lines.h"

namespace moe::cpu {
namespace {

constexpr int kPanelVectors = kLanes == 4 ? 4 : 2;
constexpr int kPanelColumns = kPanelVectors * kLanes;
constexpr int kPanelSteps = 128;
static_assert(kColumnStep % kPanelColumns == 0);

// A block's scales and biases with lanes along its lines, each [kPanelVectors, stride].
struct ScalesByGroup {
  ScalesByGroup(const Block& block, Scratch& scratch) : stride(round_up(block.groups, kLanes)) {
    scales = reserve<Floats>(scratch, Scratch::by_group, 2 * kPanelVectors * stride);
    biases = scales + kPanelVectors * stride;
    fill(scales, block.scales, block.groups);
    if (block.biases != block.scales) fill(biases, block.biases, block.groups);
  }

  void fill(Floats* target, const float* source, int64_t groups) const {
    for (int vector = 0; vector < kPanelVectors; ++vector, source += kLanes * groups) {
      for (int group = 0; group < groups; group += kLanes, target += kLanes) {
        Floats square[kLanes];
        MOE_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(source + i * groups + group);
        transpose(square);
        MOE_UNROLL
        for (int i = 0; i < kLanes; ++i) target[i] = square[i];
      }
    }
  }

  int64_t stride;
  Floats* scales;
  Floats* biases;
};

// For lines that are columns: calls body(codes, k) for each lane's worth of codes in [start, start
// + depth), with lanes along the lines of one of the panel's vectors. Transposing codes that are
// still packed takes a fraction of the shuffles that their values would.
template <typename Decoder, typename Body>
MOE_INLINE void for_each_transposed(const Block& block, int vector, int start, int depth,
                                    Body body) {
  const int64_t line_bytes = block.line_bytes;
  const uint8_t* codes =
      block.codes + vector * kLanes * line_bytes + int64_t(start) * Decoder::kBits / 8;
  for (int k = 0; k < depth; k += Decoder::kChunk, codes += Decoder::kChunkBytes) {
    Words square[kLanes];
    MOE_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = Decoder::load_chunk(codes + i * line_bytes);
    transpose(square);
    const int real = lesser(kLanes, (depth - k) / Decoder::kPerLane);
#pragma GCC unroll 1
    for (int i = 0; i < real; ++i) body(square[i], start + k + i * Decoder::kPerLane);
  }
}

template <typename Decoder, typename Dot>
void decode_across_lines(const Block& block, const ScalesByGroup& by_group, int start, int depth,
                         Words* __restrict panel) {
  constexpr int kPerLane = Decoder::kPerLane;
  const int group_shift = block.group_shift;
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    const Floats* scales = by_group.scales + vector * by_group.stride;
    const Floats* biases = by_group.biases + vector * by_group.stride;
    Words* target = panel + vector;
    for_each_transposed<Decoder>(block, vector, start, depth, [&](Words codes, int k) MOE_LAMBDA {
      const Floats scale = scales[k >> group_shift];
      const Floats bias = Decoder::kHasBias ? biases[k >> group_shift] : scale;
      Floats values[kPerLane];
      unrolled<kPerLane>([&](auto j)
                             MOE_LAMBDA { values[j] = weight<Decoder, j>(codes, scale, bias); });
      MOE_UNROLL
      for (int j = 0; j < kPerLane; j += Dot::kDepth, target += kPanelVectors) {
        *target = Dot::operand(values + j);
      }
    });
  }
}

// The bare codes as bytes, for int8 activations.
template <typename Decoder>
void unpack_across_lines(const Block& block, int start, int depth, Words* __restrict panel) {
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    Words* target = panel + vector;
    for_each_transposed<Decoder>(block, vector, start, depth, [&](Words codes, int) MOE_LAMBDA {
      unrolled<Decoder::kPerLane / 4>([&](auto j) MOE_LAMBDA {
        *target = Decoder::template bytes<j>(codes);
        target += kPanelVectors;
      });
    });
  }
}

// For lines that run along the columns: `depth` lines, from `column` of the block on. The block
// itself starts `into_group` codes into its first group.
template <typename Decoder, typename Dot>
void decode_along_lines(const Block& block, int into_group, int column, int depth,
                        Words* __restrict panel) {
  const uint8_t* codes = block.codes + column * Decoder::kBits / 8;
  const auto decode = [&](auto vector, int line) MOE_LAMBDA {
    const int group = (into_group + column + vector * kLanes) >> block.group_shift;
    const int at = line * block.groups + group;
    const Words fields =
        load_fields<Decoder::kBits, vector * kLanes>(codes + line * block.line_bytes);
    return weight<Decoder, 0>(fields, splat(block.scales[at]), splat(block.biases[at]));
  };
  for (int line = 0; line < depth; line += Dot::kDepth, panel += kPanelVectors) {
    unrolled<kPanelVectors>([&](auto vector) MOE_LAMBDA {
      Floats values[2] = {decode(vector, line)};
      if (Dot::kDepth == 2 && line + 1 < depth) values[1] = decode(vector, line + 1);
      panel[vector] = Dot::operand(values);
    });
  }
}

}  // namespace
}  // namespace moe::cpu
