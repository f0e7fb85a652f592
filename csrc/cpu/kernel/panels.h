// Decodes a panel: kPanelColumns columns of weights over a short stretch of K, small enough for the
// first-level cache, as [steps, kPanelVectors] operands whose lanes are columns.
#pragma once

#include "csrc/cpu/kernel/decoders.h"
#include "csrc/cpu/kernel/dots.h"
#include "csrc/cpu/kernel/weight_rows.h"

namespace moe::cpu {
namespace {

constexpr int kPanelVectors = kLanes == 4 ? 4 : 2;
constexpr int kPanelColumns = kPanelVectors * kLanes;
constexpr int kPanelSteps = 128;
static_assert(kColumnStep % kPanelColumns == 0);

// A block's scales and biases with lanes along its weight rows, each [kPanelVectors, stride].
struct ScalesByGroup {
  ScalesByGroup(const Block& block, Scratch& scratch) : stride(round_up(block.groups, kLanes)) {
    scales = reserve<Floats>(scratch, Scratch::by_group, 2 * kPanelVectors * stride);
    biases = scales + kPanelVectors * stride;
    fill(scales, block.scales, block.groups);
    if (block.biases != block.scales) {
      fill(biases, block.biases, block.groups);
    } else {
      std::memset(biases, 0, kPanelVectors * stride * sizeof(Floats));
    }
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

// For weight rows that are columns: fills the panel for [start, start + depth) with operand(codes,
// vector, k, step). The lanes of `codes` run along that vector's weight rows, and start at code k.
// Transposing codes that are still packed takes a fraction of the shuffles that their values would.
template <typename D, typename Dot, typename Operand>
MOE_INLINE void fill_transposed(const Block& block, int start, int depth, Words* __restrict panel,
                                Operand operand) {
  const int64_t row_bytes = block.row_bytes;
  const uint8_t* codes = block.codes + int64_t(start) * D::kBits / 8;
  for (int k = 0; k < depth; k += D::kChunk, codes += D::kChunkBytes) {
    Words squares[kPanelVectors][kLanes];
    MOE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      Words square[kLanes];
      MOE_UNROLL
      for (int i = 0; i < kLanes; ++i)
        square[i] = D::load_chunk(codes + (v * kLanes + i) * row_bytes);
      transpose(square);
      MOE_UNROLL
      for (int i = 0; i < kLanes; ++i) squares[v][i] = square[i];
    }
    const int real = lesser(kLanes, (depth - k) / D::kPerLane);
#pragma GCC unroll 1
    for (int i = 0; i < real; ++i) {
      // Stores set the pace, and are faster in order.
      unrolled<D::kPerLane / Dot::kDepth>([&](auto step) MOE_LAMBDA {
        MOE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v)
          *panel++ = operand(squares[v][i], v, start + k + i * D::kPerLane, step);
      });
    }
  }
}

template <typename D, typename Dot>
void decode_transposed(const Block& block, const ScalesByGroup& by_group, int start, int depth,
                       Words* __restrict panel) {
  const int group_shift = block.group_shift;
  const Floats *scales = by_group.scales, *biases = by_group.biases;
  const int64_t stride = by_group.stride;
  fill_transposed<D, Dot>(
      block, start, depth, panel, [&](Words codes, int vector, int k, auto step) MOE_LAMBDA {
        const int64_t at = vector * stride + (k >> group_shift);
        Floats values[Dot::kDepth];
        unrolled<Dot::kDepth>([&](auto i) MOE_LAMBDA {
          values[i] = weight<D, decltype(step)() * Dot::kDepth + i>(codes, scales[at], biases[at]);
        });
        return Dot::operand(values);
      });
}

// The bare codes as integers.
template <typename D, typename Dot>
void unpack_transposed(const Block& block, int start, int depth, Words* __restrict panel) {
  fill_transposed<D, Dot>(block, start, depth, panel,
                          [](Words codes, int, int, auto step)
                              MOE_LAMBDA { return integers<D, Dot::kDepth, step>(codes); });
}

// For weight rows that run along the columns: `depth` weight rows, from `column` of the block on.
// The block itself starts `into_group` codes into its first group.
template <typename D, typename Dot>
void decode_untransposed(const Block& block, int into_group, int column, int depth,
                         Words* __restrict panel) {
  const uint8_t* codes = block.codes + column * D::kBits / 8;
  const auto decode = [&](auto vector, int w_row) MOE_LAMBDA {
    const int group = (into_group + column + vector * kLanes) >> block.group_shift;
    const int at = w_row * block.groups + group;
    const Words fields = load_fields<D::kBits, vector * kLanes>(codes + w_row * block.row_bytes);
    return weight<D, 0>(fields, splat(block.scales[at]), splat(block.biases[at]));
  };
  for (int w_row = 0; w_row < depth; w_row += Dot::kDepth, panel += kPanelVectors) {
    unrolled<kPanelVectors>([&](auto vector) MOE_LAMBDA {
      Floats values[2] = {decode(vector, w_row)};
      if (Dot::kDepth == 2 && w_row + 1 < depth) values[1] = decode(vector, w_row + 1);
      panel[vector] = Dot::operand(values);
    });
  }
}

}  // namespace
}  // namespace moe::cpu
