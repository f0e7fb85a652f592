// One expert's matrix, read where it lies.
#pragma once

#include "metal/matmul/format.h"
#include "metal/matmul/lora.h"

namespace moe {

template <typename F>
struct WeightRow {
  const device uchar* codes;
  const device typename F::Stored* scales;
  const device typename F::Stored* biases;
  int group_stride;

  MOE_FUNC uint scale_index(int position) const thread {
    const uint group = uint(position) / F::kGroup;
    return F::kBlockScaled ? group * uint(group_stride) : group;
  }

  MOE_FUNC StoredScale<F> stored_scale(uint index) const thread {
    return StoredScale<F>{F::kHasScale ? load_bits(scales + index) : 0u,
                          F::kHasBias ? load_bits(biases + index) : 0u};
  }

  // Every weight of the pack of `Pack` codes that starts at `position`.
  template <int Pack>
  MOE_FUNC void dequantize(int position, thread float* values) const thread {
    uint words[(Pack * F::kBits + 31) / 32];
    load_words<Pack * F::kBits / 8>(codes + uint(position) / 8 * F::kBits, words);
    const Scale scale = stored_scale(scale_index(position)).widen();
    MOE_UNROLL
    for (int j = 0; j < Pack / 2; j++) {
      const int i = pair_start<F::Codes::kDistance>(j);
      const Pair pair = F::dequantize(words, i, scale);
      values[i] = pair.low;
      values[i + F::Codes::kDistance] = pair.high;
    }
  }
};

// What turns a column's dot product into its projection.
struct Finish {
  float factor;
  float bias;

  MOE_FUNC float of(float sum) const thread { return fma(sum, factor, bias); }
  // For a sum that is split between lanes, of which one adds the bias.
  MOE_FUNC float share(float sum, bool adds_bias) const thread {
    return fma(sum, factor, adds_bias ? bias : 0.0f);
  }
};

// The arrays of one projection, for all experts.
struct Projection {
  const device uchar* codes;
  const device uchar* scales;
  const device uchar* biases;
  const device uchar* bias;
  const device float* column_scales;
  MatrixParams p;
};

// `rows` weight rows of `length` codes: N of K when transposed, as a layer's are, or else K of N.
struct Matrix {
  Projection all;
  int expert;
  int rows;
  int length;

  template <typename F>
  MOE_FUNC int row_bytes() const thread {
    return length / 8 * F::kBits;
  }

  template <typename F>
  MOE_FUNC int scale_offset(int row) const thread {
    return (F::kBlockScaled ? row / all.p.rows_per_scale : row) * all.p.row_stride;
  }

  template <typename F>
  MOE_FUNC WeightRow<F> row(int index) const thread {
    using Stored = typename F::Stored;
    const size_t row_in_all =
        size_t(expert) * size_t(all.p.expert_rows) + size_t(index * all.p.row_step);
    const size_t scale =
        size_t(expert) * size_t(all.p.expert_stride) + size_t(scale_offset<F>(index));
    return WeightRow<F>{all.codes + row_in_all * size_t(row_bytes<F>()),
                        reinterpret_cast<const device Stored*>(all.scales) + scale,
                        reinterpret_cast<const device Stored*>(all.biases) + scale,
                        all.p.group_stride};
  }

  // Only a transposed matrix has a bias, or a scale for each column.
  MOE_FUNC Finish finish(int column) const thread {
    Finish result{1.0f, 0.0f};
    if (all.p.column_scale == ColumnScale::per_expert) {
      result.factor = all.column_scales[expert] / kGlobalScaleUnit;
    } else if (all.p.column_scale == ColumnScale::per_column) {
      result.factor = all.column_scales[size_t(expert) * size_t(rows) + size_t(column)];
    }
    if (all.p.bias_type != Element::none) {
      const size_t at =
          size_t(expert) * size_t(all.p.bias_expert_stride) + size_t(column * all.p.bias_stride);
      result.bias = read_float(all.bias, all.p.bias_type, at);
    }
    return result;
  }
};

// What a matmul is specialised on. With no gate, `GateFormat` repeats `UpFormat`.
template <typename XType, typename OutType, typename UpFormat, typename GateFormat, bool Gated,
          typename Function, bool Transpose, bool HasRowScales, typename LoraType>
struct Matmul {
  using X = XType;
  using Out = OutType;
  using Up = UpFormat;
  using Gate = GateFormat;
  using Lora = LoraType;
  static MOE_CONSTANT bool kGated = Gated;
  static MOE_CONSTANT bool kTranspose = Transpose;
  // For tiles only. A GEMV looks at run time.
  static MOE_CONSTANT bool kHasRowScales = HasRowScales;
  static MOE_CONSTANT bool kHasLora = LoraType::kRanks != 0;
  // Whether a row of the output has the gate's columns and then up's.
  static MOE_CONSTANT bool kKeepsBoth = Gated && is_same_v<Function, activation::identity>;
  // Weight rows that one output column takes.
  static MOE_CONSTANT int kProjections = Gated ? 2 : 1;
  // What K is a multiple of.
  static MOE_CONSTANT int kLeastK = !Transpose                              ? 1
                                    : Up::kLeastLength > Gate::kLeastLength ? Up::kLeastLength
                                                                            : Gate::kLeastLength;
  // The longest pack that suits both formats.
  static MOE_CONSTANT int kPack = Up::kPack < Gate::kPack ? Up::kPack : Gate::kPack;

  template <typename Math = ShaderMath>
  MOE_FUNC static Out output(float gate, float up, ActivationParams p) {
    return static_cast<Out>(Function::template of<Math>(Gated ? gate : up, Gated ? up : 1.0f, p));
  }

  MOE_FUNC static int out_width(int N) { return kKeepsBoth ? 2 * N : N; }

  // `to` is the column's place in a row of the output.
  MOE_FUNC static void write(device Out* to, int N, float gate, float up, ActivationParams p) {
    to[0] = output(gate, up, p);
    if (kKeepsBoth) to[N] = static_cast<Out>(up);
  }

  MOE_FUNC static float with_lora(float value, Adapters all, bool is_gate, int expert, int slot,
                                  int column) {
    return LoraType::template added_to<Transpose>(value, all, Gated && is_gate, expert, slot,
                                                  column);
  }

  MOE_FUNC static Matrix matrix(Projection all, int expert, int K, int N) {
    return Matrix{all, expert, Transpose ? N : K, Transpose ? K : N};
  }

  // For a lane that takes either the gate or up.
  MOE_FUNC static Matrix either(Matrix up, Matrix gate, bool takes_gate) {
    if (Gated && takes_gate) up.all = gate.all;
    return up;
  }

  // The host pads rows of x to 16 elements, which only matters without a transpose.
  MOE_FUNC static int row_length(int K) { return (K + 15) & ~15; }

  MOE_FUNC static const device X* row_of(const device X* x, int row, int K) {
    return x + size_t(row) * size_t(row_length(K));
  }
};

}  // namespace moe
